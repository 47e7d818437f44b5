# Other libraries' arrays. These functions run on the thread that passed the array, since that is
# where its library knows the current stream. None of them waits.

cdef tuple NEVER_FOREIGN = (np.ndarray, list, tuple, str, bytes, int, float, np.generic)


cdef object borrow_foreign(value, str label):
    """A private Tensor for an array on a GPU. Any other value is left for numpy to take."""
    if isinstance(value, NEVER_FOREIGN):
        return value
    try:
        if type(value) is Tensor:
            return (<Tensor>value).borrow()
        kind, number = dlpack_device(value)
        if kind in (DL_CUDA, DL_CUDA_MANAGED):
            return from_gpu_dlpack(value, number)
        if kind in (DL_CPU, DL_CUDA_HOST):
            return from_host_dlpack(value)
        interface = getattr(value, "__cuda_array_interface__", None)
        return value if interface is None else from_array_interface(value, interface)
    except TritonError as error:
        raise type(error)(f"{label}: {error}") from None
    except Exception as error:
        raise InvalidArgumentError(f"{label}: {error}") from None


cdef tuple dlpack_device(value):
    try:
        return tuple(value.__dlpack_device__())
    except Exception:  # Some containers have the method, and refuse it for what they hold.
        return None, None


cdef object from_host_dlpack(value):
    # A library's own __array__ knows more of its types, but numpy's lack bfloat16.
    if hasattr(value, "__array__") and not str(getattr(value, "dtype", "")).endswith("bfloat16"):
        return value
    cdef Import imported = Import(value, None)
    return np.asarray(imported).view(numpy_dtype(imported.datatype))


cdef Tensor from_gpu_dlpack(value, int gpu):
    cdef Lane lane = take_lane(gpu)
    cdef Import imported = None
    with lane:  # torch exports only from the current device.
        imported = Import(value, <uintptr_t>lane.stream)  # The producer makes the stream wait.
    if imported.tensor.device_type not in (DL_CUDA, DL_CUDA_MANAGED) or imported.tensor.device_id != gpu:
        raise TypeError("its DLPack capsule is not on the device that it named")
    cdef Tensor tensor = tensor_at(imported, imported.data, gpu, imported.datatype, imported.shape)
    check_contiguous(tensor, imported.strides)
    tensor.is_readonly = imported.is_readonly
    lane.mark(lane.stream)
    tensor.pending = lane
    return tensor


cdef Tensor from_array_interface(value, interface):
    if interface.get("mask") is not None:
        raise ValueError("a mask can't be sent")
    dtype = np.dtype(interface["typestr"])
    if not dtype.isnative or datatype_of(dtype) == TYPE_BYTES:
        raise TypeError(f"Triton has no type {dtype.str!r} on a GPU")
    address, is_readonly = interface["data"]
    shape = tuple([operator.index(length) for length in interface["shape"]])
    cdef Tensor tensor = tensor_at(value, <char*><uintptr_t>address, 0, datatype_of(dtype), shape)
    check_contiguous(tensor, interface.get("strides"))
    tensor.is_readonly = is_readonly
    if not tensor.nbytes:
        return tensor
    tensor.gpu = gpu_holding(tensor.data)
    gpu_holding(tensor.data + tensor.nbytes - 1)

    stream = interface.get("stream")
    if stream == 0:
        raise ValueError("stream 0 is ambiguous, so the CUDA array interface forbids it")
    if stream is not None:
        tensor.pending = take_lane(tensor.gpu)
        tensor.pending.mark(<void*><uintptr_t>stream)
    elif interface.get("version", 0) < 3:  # It had no way to name a stream.
        tensor.pending = take_lane(tensor.gpu)
        tensor.pending.mark_all()
    return tensor


cdef int gpu_holding(const char* address) except -1:
    need_driver()
    cdef int memory_type = 0, gpu = -1
    cdef int[2] attributes = [POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL]
    cdef (void*)[2] values = [&memory_type, &gpu]
    if cuda.PointerGetAttributes(2, attributes, values, address) or not memory_type or gpu < 0:
        raise ValueError(f"CUDA knows no memory at {<uintptr_t>address:#x}")
    return gpu


cdef int check_contiguous(Tensor tensor, strides) except -1:
    if strides is None or not tensor.nbytes:
        return 0
    expected = tensor.dtype.itemsize
    for length, stride in reversed(list(zip(tensor.shape, strides, strict=True))):
        if length != 1 and stride != expected:
            raise ValueError(
                f"a GPU array must be contiguous, but its shape {tensor.shape} has the strides "
                f"{tuple(strides)} in bytes; call contiguous() or ascontiguousarray() first"
            )
        expected *= length
    return 0


cdef Payload tensor_payload(Payload payload, Tensor tensor, bint snapshot, bint is_piece):
    cdef Port port = payload.port
    cdef int64_t shape[MAX_RANK]
    if port.is_checked and tensor.datatype != port.datatype:
        expected = "strings" if port.datatype == TYPE_BYTES else port.dtype
        raise InvalidArgumentError(f"{port.label}: expected {expected}, got a GPU array of {tensor.dtype}")
    for axis, length in enumerate(tensor.shape):
        shape[axis] = length
    payload.set_shape(shape, len(tensor.shape), not is_piece)
    if snapshot:
        tensor = tensor.snapshot()
    payload.datatype = tensor.datatype
    payload.owner = tensor
    payload.data = tensor.data
    payload.size = tensor.nbytes
    return payload
