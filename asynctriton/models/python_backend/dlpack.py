"""A `model.py`'s tensors through DLPack, which numpy speaks only in part."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import TritonError, shorten
from ...spec import datatype_of, dtype_of
from .errors import TritonModelException

HOST = (1, 0)
_CUDA = 2, 13  # DLPack's devices: a GPU's own memory, and managed memory.
_DEVICE_OFFSET = 8
_UINT, _BFLOAT = 1, 4  # DLPack's type codes.
_TYPE_CODE_OFFSET = 20  # In a DLTensor, after the data pointer, the device and the rank.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(name: str, array: NDArray[Any]) -> Any:
    if array.dtype.kind in "OSUT":
        raise TritonModelException(f"tensor {name!r}: DLPack can't carry strings")
    array = np.require(array, requirements="W")
    if array.dtype.name != "bfloat16":
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()  # numpy's DLPack has no bfloat16.
    _type_code(capsule).value = _BFLOAT
    return capsule


def adopt(name: str, source: Any, to_gpu: Callable[[Any, str], Any]) -> Any:
    """The array behind a capsule or an exporter."""
    try:
        exporter = source if hasattr(source, "__dlpack__") else _Capsule(source)
        kind, gpu = exporter.__dlpack_device__()
        if kind in _CUDA:
            return to_gpu(exporter, f"cuda:{gpu}")
        if exporter is not source:
            return exporter.to_array()
        capsule = source.__dlpack__() if kind == HOST[0] else source.__dlpack__(dl_device=HOST)
        return _Capsule(capsule).to_array()
    except (BufferError, RuntimeError, TypeError, ValueError, TritonError) as error:
        raise TritonModelException(
            f"tensor {name!r}: expected a DLPack exporter, or an unused capsule, "
            f"got {shorten(source)}: {error}"
        ) from error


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
