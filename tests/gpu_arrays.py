"""Another GPU library, for the tests: it produces and consumes arrays through the protocols alone.

It calls only the driver's public functions, so it is the same on the fake and on a GPU.
"""

import ctypes
import weakref
from contextlib import contextmanager

import numpy as np
from cuda.bindings import driver

LONG = 0.15
"""Seconds for which `delay` holds a stream up."""
_USLEEP = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


def call(name, *arguments):
    result, *values = getattr(driver, name)(*arguments)
    assert result == 0, f"{name} gave {result!r}"
    return values[0] if values else None


@contextmanager
def current(gpu=0):
    call("cuInit", 0)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", gpu))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
        call("cuDevicePrimaryCtxRelease", gpu)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", DLTensor),
    )


def header_of(capsule):
    return DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))


def inside(capsule):
    if capsule_name(capsule) == b"dltensor":
        return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return header_of(capsule).dl_tensor


def numpy_at(address, shape, dtype):
    """A numpy array at any address. It is only a description unless the host can read there."""
    interface = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (address, False)}
    return np.asarray(type("Memory", (), {"__array_interface__": interface})())


class Stream:
    """Its copies go through pinned memory, so that a real driver doesn't wait for them either."""

    def __init__(self, gpu=0):
        self.gpu = gpu
        self._pinned = []
        with current(gpu):
            call("cuDevicePrimaryCtxRetain", gpu)
            self.handle = int(call("cuStreamCreate", 1))
        weakref.finalize(self, self._close, gpu, self.handle, self._pinned)

    @staticmethod
    def _close(gpu, handle, pinned):
        with current(gpu):
            call("cuStreamSynchronize", handle)
            for address in pinned:
                call("cuMemFreeHost", address)
            call("cuStreamDestroy", handle)
            call("cuDevicePrimaryCtxRelease", gpu)

    def _staging(self, shape, dtype):
        with current(self.gpu):
            self._pinned.append(call("cuMemHostAlloc", np.empty(shape, dtype).nbytes or 1, 1))
        return numpy_at(self._pinned[-1], shape, dtype)

    def copy(self, target, source, size, delay=0):
        with current(self.gpu):
            if delay:
                function = driver.CUhostFn(_USLEEP)
                call("cuLaunchHostFunc", self.handle, function, int(delay * 1e6))
            if size:
                call("cuMemcpyAsync", target, source, size, self.handle)

    def write(self, address, values, delay=0):
        staged = self._staging(values.shape, values.dtype)
        staged[...] = values
        self.copy(address, staged.ctypes.data, staged.nbytes, delay)

    def read(self, address, shape, dtype, delay=0):
        """Queues a copy, and returns the function that waits for its values."""
        staged = self._staging(shape, np.dtype(dtype))
        self.copy(staged.ctypes.data, address, staged.nbytes, delay)
        return lambda: self.synchronize() or staged.copy()

    def synchronize(self):
        with current(self.gpu):
            call("cuStreamSynchronize", self.handle)

    @contextmanager
    def capturing(self):
        """Captures a graph in the strictest mode, and fails if anything spoils it."""
        with current(self.gpu):
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
            call("cuStreamBeginCapture", self.handle, mode)
            try:
                yield
            finally:
                call("cuStreamEndCapture", self.handle)

    def precede(self, other):
        with current(self.gpu):
            event = call("cuEventCreate", 2)
            call("cuEventRecord", event, self.handle)
            call("cuStreamWaitEvent", other, event, 0)
            call("cuEventDestroy", event)


def address_of(tensor, stream=None):
    """Where a consumer on that stream finds an array. With no stream it asks for no ordering."""
    capsule = tensor.__dlpack__(stream=stream.handle if stream else -1, max_version=(1, 0))
    return (inside(capsule).data or 0) + inside(capsule).byte_offset


def read(tensor):
    """A GPU array's values, as a DLPack consumer sees them."""
    stream = Stream(tensor.__dlpack_device__()[1])
    return stream.read(address_of(tensor, stream), tensor.shape, tensor.dtype)()


class GpuMemory:
    """An array that its stream fills, `delay` seconds from now."""

    def __init__(self, values, *, delay=0, gpu=0):
        self.stream = Stream(gpu)
        self.shape, self.dtype = values.shape, values.dtype
        with current(gpu):
            self.address = int(call("cuMemAlloc", values.nbytes or 1))
        weakref.finalize(self, self._free, self.stream, self.address)
        self.layout = numpy_at(self.address, self.shape, self.dtype)
        self.stream.write(self.address, values, delay)

    @staticmethod
    def _free(stream, address):
        stream.synchronize()
        with current(stream.gpu):
            call("cuMemFree", address)


class GpuArray(GpuMemory):
    """Exports through DLPack. numpy writes the capsule, in which only the device is changed."""

    def __dlpack_device__(self):
        return 2, self.stream.gpu

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream != -1:
            self.stream.precede(stream or 1)
        exported = self.layout.view(_Holder)
        exported.owner = self
        capsule = exported.__dlpack__(max_version=max_version)
        inside(capsule).device_type, inside(capsule).device_id = self.__dlpack_device__()
        return capsule


class _Holder(np.ndarray):
    pass


class InterfaceArray(GpuMemory):
    """Exports through the CUDA array interface, with any of its fields changed."""

    def __init__(self, values, *, delay=0, gpu=0, **changes):
        super().__init__(values, delay=delay, gpu=gpu)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "stream": self.stream.handle,
        } | changes
