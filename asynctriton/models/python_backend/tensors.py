"""Tensors as a `model.py` sees them, and their exchange through DLPack."""

import ctypes
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ... import _native
from ..._native import NamedArray
from ...errors import TritonError, shorten
from ...spec import datatype_of, dtype_of
from .errors import TritonModelException

_HOST = (1, 0)
_CUDA = 2, 13  # DLPack's devices: a GPU's own memory, and managed memory.
_DEVICE_OFFSET = 8
_UINT, _BFLOAT = 1, 4  # DLPack's type codes.
_TYPE_CODE_OFFSET = 20  # In a DLTensor, after the data pointer, the device and the rank.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedArray):
    __slots__ = ()

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return datatype_of(self._array.dtype)

    def is_cpu(self) -> bool:
        return not isinstance(self._array, _native.Tensor)

    def to_dlpack(self) -> Any:
        if not self.is_cpu():
            return self._array.__dlpack__()
        if self._array.dtype.kind in "OSUT":
            raise TritonModelException(f"tensor {self._name!r}: DLPack can't carry strings")
        array = np.require(self._array, requirements="W")
        if array.dtype.name != "bfloat16":
            return array.__dlpack__()
        capsule = array.view(np.uint16).__dlpack__()  # numpy's DLPack has no bfloat16.
        _type_code(capsule).value = _BFLOAT
        return capsule

    def __dlpack__(self, stream: object = None) -> Any:
        return self.to_dlpack() if self.is_cpu() else self._array.__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST if self.is_cpu() else self._array.__dlpack_device__()

    @classmethod
    def from_dlpack(cls, name: str, source: Any) -> Self:
        """Takes a capsule or an exporter. What is on a CUDA device stays there."""
        try:
            exporter = source if hasattr(source, "__dlpack__") else _Capsule(source)
            kind, gpu = exporter.__dlpack_device__()
            if kind in _CUDA:
                return cls(name, _native.to_device_blocking(exporter, f"cuda:{gpu}"))
            if not hasattr(source, "__dlpack__"):
                capsule = source
            elif source.__dlpack_device__()[0] == _HOST[0]:
                capsule = source.__dlpack__()
            else:
                capsule = source.__dlpack__(dl_device=_HOST)
            return cls(name, _Capsule(capsule).to_array())
        except (BufferError, RuntimeError, TypeError, ValueError, TritonError) as error:
            raise TritonModelException(
                f"tensor {name!r}: expected a DLPack exporter, or an unused capsule, "
                f"got {shorten(source)}: {error}"
            ) from error

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}: {self._array.dtype}{self.shape()}>"


class _Capsule:
    """numpy takes only exporters."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **ignored: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        address = _capsule_pointer(self._capsule, b"dltensor") + _DEVICE_OFFSET
        kind, number = (ctypes.c_int32 * 2).from_address(address)
        return kind, number

    def to_array(self) -> NDArray[Any]:
        code = _type_code(self._capsule)
        if code.value != _BFLOAT:
            return np.from_dlpack(self)
        code.value = _UINT
        return np.from_dlpack(self).view(dtype_of(datatype_of("BF16")))


def _type_code(capsule: object) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_OFFSET)
