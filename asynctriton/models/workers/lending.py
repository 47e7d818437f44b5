"""Tensors in messages between processes. The bytes stay on the GPU, and go through CUDA IPC."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from ... import _native
from ..._native import Tensor
from ...errors import TritonError


def pickle_lending(
    message: object, buffer_callback: Callable[[pickle.PickleBuffer], bool]
) -> tuple[bytes, list[Tensor]]:
    """A pickle, and the tensors that must live until the other process has loaded it."""
    lender = _Lender(file := io.BytesIO(), 5, buffer_callback=buffer_callback)
    lender.loans = []
    lender.dump(message)
    return file.getvalue(), lender.loans


class _Lender(pickle.Pickler):
    loans: list[Tensor]

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        loan, arguments = _native.lend(value)
        self.loans.append(loan)
        return _fetch, arguments


def _fetch(*arguments: Any) -> Tensor | _Lost:
    try:
        return _native.fetch_lent(*arguments)
    except TritonError as error:
        return _Lost(type(error), str(error))


class _Lost:
    """Raises when it is used, so that only its own request fails, and not the whole channel."""

    def __init__(self, kind: type[TritonError], message: str) -> None:
        self._kind, self._message = kind, message

    def __getattr__(self, name: str) -> NoReturn:
        raise self._kind(self._message)
