# Tensors from one process to another, through CUDA IPC. The receiver copies and unmaps at once, so
# neither process depends on the other for longer than one message.

def lend(Tensor tensor not None):
    """A private copy, and the arguments with which another process fetches it while that lives."""
    cdef Tensor copy = copy_of(tensor.borrow(), tensor.gpu)
    if not copy.block.ipc:
        raise UnsupportedError(f"{tensor.device} has no CUDA IPC, which worker processes need")
    return copy, (copy.block.ipc.opaque[:sizeof(IpcHandle)], copy.gpu, copy.datatype, copy.shape)


def fetch_lent(bytes encoded not None, int gpu, int datatype, tuple shape not None):
    cdef Tensor copy = empty_at(gpu, datatype, shape)
    cdef IpcHandle handle
    cdef char* source = NULL
    cdef int result = 0
    cdef Lane lane = take_lane(gpu)
    memcpy(&handle, <char*>encoded, min(len(encoded), <Py_ssize_t>sizeof(handle)))
    with lane:
        with nogil:
            result = cuda.IpcOpenMemHandle(&source, handle, IPC_LAZY_PEER_ACCESS)
        lane.check(result, "mapping another process's memory")
        try:
            lane.copy(copy.data, source, copy.nbytes)
            lane.finish()
        finally:
            with nogil:
                cuda.IpcCloseMemHandle(source)
    return copy
