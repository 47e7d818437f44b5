# The CUDA driver's functions, as of 12.5. The table is filled on first use, so the extension builds
# and imports with no CUDA, and Triton's threads call the driver without the GIL.

cdef enum:
    CPU = -1                    # A place is one of these two, or a GPU's number.
    PINNED = -2
    MOST_GPUS = 64
    CUDA_OUT_OF_MEMORY = 2
    CUDA_NOT_INITIALIZED = 3
    CUDA_NOT_READY = 600
    LEGACY_STREAM = 1
    STREAM_NON_BLOCKING = 1
    EVENT_SLEEPS = 1 | 2        # Blocking sync, so that a wait burns no core, and no timing.
    CAPTURE_RELAXED = 2
    PINNED_PORTABLE = 1
    IPC_LAZY_PEER_ACCESS = 1
    POINTER_MEMORY_TYPE = 2
    POINTER_DEVICE_ORDINAL = 9

cdef struct IpcHandle:
    char opaque[64]

cdef struct DriverApi:
    int (*GetErrorName)(int result, const char**) noexcept nogil
    int (*DeviceGetCount)(int*) noexcept nogil
    int (*DeviceGet)(int* device, int ordinal) noexcept nogil
    int (*DeviceTotalMem)(size_t*, int device) noexcept nogil
    int (*DevicePrimaryCtxGetState)(int device, unsigned* flags, int* is_active) noexcept nogil
    int (*DevicePrimaryCtxRetain)(void** context, int device) noexcept nogil
    int (*DevicePrimaryCtxRelease)(int device) noexcept nogil
    int (*CtxPushCurrent)(void* context) noexcept nogil
    int (*CtxPopCurrent)(void** context) noexcept nogil
    int (*CtxSetCurrent)(void* context) noexcept nogil
    int (*ThreadExchangeStreamCaptureMode)(int* mode) noexcept nogil
    int (*CtxRecordEvent)(void* context, void* event) noexcept nogil
    int (*CtxWaitEvent)(void* context, void* event) noexcept nogil
    int (*MemAlloc)(char**, size_t) noexcept nogil
    int (*MemFree)(char*) noexcept nogil
    int (*MemHostAlloc)(char**, size_t, unsigned flags) noexcept nogil
    int (*MemFreeHost)(char*) noexcept nogil
    int (*MemcpyAsync)(void* target, const void* source, size_t, void* stream) noexcept nogil
    int (*PointerGetAttributes)(unsigned count, int* attributes, void** values, const void*) noexcept nogil
    int (*StreamCreate)(void**, unsigned flags) noexcept nogil
    int (*StreamDestroy)(void*) noexcept nogil
    int (*StreamWaitEvent)(void* stream, void* event, unsigned flags) noexcept nogil
    int (*EventCreate)(void**, unsigned flags) noexcept nogil
    int (*EventDestroy)(void*) noexcept nogil
    int (*EventRecord)(void* event, void* stream) noexcept nogil
    int (*EventQuery)(void*) noexcept nogil
    int (*EventSynchronize)(void*) noexcept nogil
    int (*IpcGetMemHandle)(IpcHandle*, char*) noexcept nogil
    int (*IpcOpenMemHandle)(char**, IpcHandle, unsigned flags) noexcept nogil
    int (*IpcCloseMemHandle)(char*) noexcept nogil

cdef DriverApi cuda
cdef int gpu_count = 0           # Zero until the driver has been loaded.
cdef int gpu_handles[MOST_GPUS]
cdef void* contexts[MOST_GPUS]   # Each GPU's primary context, while it is retained.
cdef bint driver_is_forked = False


cdef int bind_to(void* slot, uintptr_t function) except -1:
    memcpy(slot, &function, sizeof(function))
    return 0


cdef int load_driver() except -1:
    """Fills the table, and returns the number of GPUs."""
    find = devices.open_driver()
    bind_to(&cuda.GetErrorName, find(b"cuGetErrorName"))
    bind_to(&cuda.DeviceGetCount, find(b"cuDeviceGetCount"))
    bind_to(&cuda.DeviceGet, find(b"cuDeviceGet"))
    bind_to(&cuda.DeviceTotalMem, find(b"cuDeviceTotalMem"))
    bind_to(&cuda.DevicePrimaryCtxGetState, find(b"cuDevicePrimaryCtxGetState"))
    bind_to(&cuda.DevicePrimaryCtxRetain, find(b"cuDevicePrimaryCtxRetain"))
    bind_to(&cuda.DevicePrimaryCtxRelease, find(b"cuDevicePrimaryCtxRelease"))
    bind_to(&cuda.CtxPushCurrent, find(b"cuCtxPushCurrent"))
    bind_to(&cuda.CtxPopCurrent, find(b"cuCtxPopCurrent"))
    bind_to(&cuda.CtxSetCurrent, find(b"cuCtxSetCurrent"))
    bind_to(&cuda.ThreadExchangeStreamCaptureMode, find(b"cuThreadExchangeStreamCaptureMode"))
    bind_to(&cuda.CtxRecordEvent, find(b"cuCtxRecordEvent"))
    bind_to(&cuda.CtxWaitEvent, find(b"cuCtxWaitEvent"))
    bind_to(&cuda.MemAlloc, find(b"cuMemAlloc"))
    bind_to(&cuda.MemFree, find(b"cuMemFree"))
    bind_to(&cuda.MemHostAlloc, find(b"cuMemHostAlloc"))
    bind_to(&cuda.MemFreeHost, find(b"cuMemFreeHost"))
    bind_to(&cuda.MemcpyAsync, find(b"cuMemcpyAsync"))
    bind_to(&cuda.PointerGetAttributes, find(b"cuPointerGetAttributes"))
    bind_to(&cuda.StreamCreate, find(b"cuStreamCreate"))
    bind_to(&cuda.StreamDestroy, find(b"cuStreamDestroy"))
    bind_to(&cuda.StreamWaitEvent, find(b"cuStreamWaitEvent"))
    bind_to(&cuda.EventCreate, find(b"cuEventCreate"))
    bind_to(&cuda.EventDestroy, find(b"cuEventDestroy"))
    bind_to(&cuda.EventRecord, find(b"cuEventRecord"))
    bind_to(&cuda.EventQuery, find(b"cuEventQuery"))
    bind_to(&cuda.EventSynchronize, find(b"cuEventSynchronize"))
    bind_to(&cuda.IpcGetMemHandle, find(b"cuIpcGetMemHandle"))
    bind_to(&cuda.IpcOpenMemHandle, find(b"cuIpcOpenMemHandle"))
    bind_to(&cuda.IpcCloseMemHandle, find(b"cuIpcCloseMemHandle"))

    cdef int gpu, count
    check_cuda(cuda.DeviceGetCount(&count), "counting the GPUs")
    count = min(count, MOST_GPUS)
    for gpu in range(count):
        check_cuda(cuda.DeviceGet(&gpu_handles[gpu], gpu), "finding a GPU")
    return count


cdef const char* result_name(int result) noexcept nogil:
    cdef const char* name = NULL
    if cuda.GetErrorName(result, &name):
        return "an unknown CUDA error"
    return name


cdef int check_cuda(int result, str action) except -1:
    if result:
        kind = UnavailableError if result == CUDA_OUT_OF_MEMORY else InternalError
        raise kind(f"{action} failed with {text_of(result_name(result))}")
    return 0


# Every block, stream, event and mapping retains its GPU's primary context, which torch and the
# CUDA runtime share. So whatever outlives its server stays valid, and the last one frees the GPU.

cdef int retain_context(int gpu) noexcept nogil:
    cdef void* context
    cdef int result = CUDA_NOT_INITIALIZED
    if not driver_is_forked:
        result = cuda.DevicePrimaryCtxRetain(&context, gpu_handles[gpu])
    if not result:
        contexts[gpu] = context
    return result


cdef void release_context(int gpu) noexcept nogil:
    if not driver_is_forked:
        cuda.DevicePrimaryCtxRelease(gpu_handles[gpu])


cdef extern from * nogil:
    """
    static __thread int contexts_entered, threads_capture_mode;
    """
    int contexts_entered, threads_capture_mode


cdef int enter_context(int gpu) noexcept nogil:
    """Makes a retained context current. Pushing leaves the thread's own choice of device alone."""
    global contexts_entered, threads_capture_mode
    cdef int result = CUDA_NOT_INITIALIZED if driver_is_forked else cuda.CtxPushCurrent(contexts[gpu])
    if result:
        return result
    if not contexts_entered:  # In the default mode, an allocation or a wait spoils any thread's capture.
        threads_capture_mode = CAPTURE_RELAXED
        cuda.ThreadExchangeStreamCaptureMode(&threads_capture_mode)
    contexts_entered += 1
    return 0


cdef void leave_context() noexcept nogil:
    global contexts_entered
    cdef void* context
    contexts_entered -= 1
    if not contexts_entered:
        cuda.ThreadExchangeStreamCaptureMode(&threads_capture_mode)
    cuda.CtxPopCurrent(&context)


cdef int retain_and_enter(int gpu) noexcept nogil:
    cdef int result = retain_context(gpu)
    if result:
        return result
    result = enter_context(gpu)
    if result:
        release_context(gpu)
    return result
