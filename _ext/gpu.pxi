cdef enum:
    POLL_NS = 20_000  # A small copy ends sooner than that, and sleeping on an event takes longer.


@cython.final
@cython.internal
cdef class Lane:
    """A stream and an event, for one wait or one set of copies, so that none holds up another.

    As a context manager, it makes its GPU current.
    """

    cdef int gpu
    cdef bint is_retained
    cdef void* stream
    cdef void* event

    def __cinit__(self, int gpu):
        cdef int result
        self.gpu = gpu
        with nogil:  # The first one creates the context, which is slow.
            result = retain_context(gpu)
        check_cuda(result, f"opening cuda:{gpu}")
        self.is_retained = True
        with self:
            self.check(cuda.StreamCreate(&self.stream, STREAM_NON_BLOCKING), "creating a stream")
            self.check(cuda.EventCreate(&self.event, EVENT_SLEEPS), "creating an event")

    def __dealloc__(self):
        # The driver itself keeps a stream or an event until its work is done.
        if self.is_retained and enter_context(self.gpu) == 0:
            if self.event:
                cuda.EventDestroy(self.event)
            if self.stream:
                cuda.StreamDestroy(self.stream)
            leave_context()
            release_context(self.gpu)

    def __enter__(self):
        self.check(enter_context(self.gpu), "entering the context")
        return self

    def __exit__(self, kind, error, traceback):
        leave_context()

    cdef int check(self, int result, str action) except -1:
        return check_cuda(result, f"{action} on cuda:{self.gpu}") if result else 0

    cdef int mark(self, void* stream) except -1:
        """Has the event follow the work that is queued on a stream."""
        with self:
            self.check(cuda.EventRecord(self.event, stream), "recording an event")
        return 0

    cdef int mark_all(self) except -1:
        """Has the event follow the work on every stream of the GPU."""
        with self:
            self.check(cuda.CtxRecordEvent(contexts[self.gpu], self.event), "recording an event")
        return 0

    cdef int hold_back(self, void* stream) except -1:
        """Has a stream's later work follow the event."""
        with self:
            self.check(cuda.StreamWaitEvent(stream, self.event, 0), "ordering a stream")
        return 0

    cdef int hold_back_all(self) except -1:
        with self:
            self.check(cuda.CtxWaitEvent(contexts[self.gpu], self.event), "ordering the streams")
        return 0

    cdef bint is_done(self) except -1:
        cdef int result = 0
        with self:
            result = cuda.EventQuery(self.event)
        return result == 0

    cdef int copy(self, void* target, const void* source, size_t size) except -1:
        cdef int result = 0
        if size:
            with self, nogil:  # The driver blocks on pageable memory.
                result = cuda.MemcpyAsync(target, source, size, self.stream)
        return self.check(result, f"copying {size:,} bytes") if result else 0

    cdef int wait(self) except -1:
        """Blocks until the event has passed, and gives the lane back."""
        cdef int result = CUDA_NOT_READY
        cdef uint64_t polls_until = now_ns() + POLL_NS
        with self, nogil:
            while result == CUDA_NOT_READY and now_ns() < polls_until:
                result = cuda.EventQuery(self.event)
            if result == CUDA_NOT_READY:
                result = cuda.EventSynchronize(self.event)
        self.check(result, "queued work")
        return self.give_back()

    cdef int finish(self) except -1:
        """Blocks until its copies are done, and gives the lane back."""
        self.mark(self.stream)
        return self.wait()

    cdef int give_back(self) except -1:
        gpu = open_gpus.get(self.gpu)
        if gpu is not None:
            (<Gpu>gpu).idle_lanes.append(self)
        return 0


@cython.final
@cython.internal
cdef class Gpu:
    """Owns one GPU's streams, events and cached blocks, from first use until the server closes."""

    cdef int number
    cdef size_t total_memory
    cdef list idle_lanes
    cdef Lane anchor  # Keeps the context alive while there is no block.

    def __cinit__(self, int number):
        self.number = number
        self.anchor = Lane(number)
        self.idle_lanes = []
        check_cuda(cuda.DeviceTotalMem(&self.total_memory, gpu_handles[number]), "sizing a GPU")

    cdef void apply_limits(self) noexcept:
        cdef size_t limit = self.total_memory // 5 * 4 if limits.gpu < 0 else limits.gpu
        set_limits(&gpu_arenas[self.number], limit, limit if limits.is_serving else 0)

    cdef int close(self) except -1:
        with nogil:
            empty_arena(&gpu_arenas[self.number])
        self.idle_lanes.clear()
        self.anchor = None
        return 0


cdef struct Limits:
    bint is_serving  # With no server nothing would trim a cache, so there is none.
    int64_t gpu      # Negative for the default.

cdef Limits limits = Limits(False, -1)
cdef dict open_gpus = {}


cdef int need_driver() except -1:
    global gpu_count
    if driver_is_forked:
        raise UnavailableError("CUDA doesn't survive a fork: use multiprocessing's spawn method")
    if gpu_count:
        return 0
    cdef int gpu, count = load_driver()
    if not gpu_count:  # Another thread may have been faster.
        for gpu in range(count):
            init_arena(&gpu_arenas[gpu], gpu)
        gpu_count = count
    return 0


cdef Gpu open_gpu(int number):
    global pinning_gpu
    need_driver()
    gpu = open_gpus.get(number)
    if gpu is not None:
        return gpu
    if not 0 <= number < gpu_count:
        raise InvalidArgumentError(
            f"there is no device 'cuda:{number}': this process sees {gpu_count} CUDA "
            f"device{'s' * (gpu_count != 1)}"
        )
    gpu = Gpu(number)
    (<Gpu>gpu).apply_limits()
    if not open_gpus:
        pinning_gpu = number
    return open_gpus.setdefault(number, gpu)


cdef bint place_is_open(int place) except -1:
    return place == CPU or (bool(open_gpus) if place == PINNED else place in open_gpus)


cdef Arena* open_arena(int place) except NULL:
    if place >= 0:
        open_gpu(place)
    elif place == PINNED:
        open_gpu(pinning_gpu if open_gpus else 0)
    return arena_of(place)


cdef Lane take_lane(int number):
    cdef list idle = open_gpu(number).idle_lanes
    return idle.pop() if idle else Lane(number)


cdef int copy_and_wait(int gpu, void* target, const void* source, size_t size) except -1:
    cdef Lane lane = take_lane(gpu)
    lane.copy(target, source, size)
    return lane.finish()


def reset_pool(size_t host_cache, host_limit=None, pinned_limit=None, gpu_limit=None):
    """Frees what is cached, sets the limits, and starts the statistics anew.

    A server passes its options. With only a cache of 0, nothing is kept, and the GPUs are let go.
    """
    limits.is_serving = pinned_limit is not None
    limits.gpu = -1 if gpu_limit is None else gpu_limit
    cdef size_t pinned = NO_LIMIT if pinned_limit is None else pinned_limit
    set_limits(&host_arena, NO_LIMIT if host_limit is None else host_limit, host_cache)
    set_limits(&pinned_arena, pinned, pinned if limits.is_serving else 0)
    with nogil:
        empty_arena(&host_arena)
        empty_arena(&pinned_arena)
    while open_gpus:
        gpu = <Gpu>open_gpus.popitem()[1]
        gpu.apply_limits()
        gpu.close()
    cdef int place
    for place in range(PINNED, gpu_count):
        reset_stats(arena_of(place))


def trim_pool(uint64_t epochs_kept):
    """Frees the blocks that sat idle through that many epochs, or with 0 every idle block."""
    cdef int place
    with nogil:
        for place in range(PINNED, gpu_count):
            if epochs_kept:
                free_long_dropped(arena_of(place), epochs_kept)
            else:
                recover_dropped(arena_of(place), True)
            if trim_arena(arena_of(place), epochs_kept) and place == CPU:
                malloc_trim(0)


def pool_stats():
    cdef dict by_device = {}
    cdef ArenaStats stats
    cdef int place
    for place in [CPU, PINNED, *range(gpu_count)]:
        lock(&arena_of(place).mutex)
        stats = arena_of(place).stats
        unlock(&arena_of(place).mutex)
        if place == CPU or stats.peak or stats.cached or place in open_gpus:
            by_device[devices.name_of(place)] = stats
    return by_device
