# The arenas of pinned and GPU memory. A block that other libraries have seen is "exposed": their
# streams may still be using it when it is dropped, and we can't know which streams. So it waits for
# a fence, an event that follows all the work on the GPU. One fence covers every block that waits.

cdef Arena pinned_arena
cdef Arena gpu_arenas[MOST_GPUS]
cdef int pinning_gpu = 0  # Whose context allocates pinned memory.


cdef inline Arena* arena_of(int place) noexcept nogil:
    if place >= 0:
        return &gpu_arenas[place]
    return &host_arena if place == CPU else &pinned_arena


cdef inline int memory_of(int place) noexcept nogil:
    if place >= 0:
        return MEMORY_GPU
    return MEMORY_CPU if place == CPU else MEMORY_PINNED


cdef int allocate_on_device(Block* block) noexcept nogil:
    cdef int place = block.arena.place
    block.gpu = pinning_gpu if place == PINNED else place
    cdef int result = retain_and_enter(block.gpu)
    if result:
        return result
    if place == PINNED:
        result = cuda.MemHostAlloc(&block.data, block.capacity, PINNED_PORTABLE)
    else:
        result = cuda.MemAlloc(&block.data, block.capacity)
    if result:
        leave_context()
        release_context(block.gpu)
        return result
    if place != PINNED:
        block.ipc = <IpcHandle*>calloc(1, sizeof(IpcHandle))
        if block.ipc and cuda.IpcGetMemHandle(block.ipc, block.data):  # Not every platform has IPC.
            free(block.ipc)
            block.ipc = NULL
    leave_context()
    return 0


cdef void free_on_device(Block* block) noexcept nogil:
    free(block.ipc)
    if enter_context(block.gpu) == 0:
        if block.arena.place == PINNED:
            cuda.MemFreeHost(block.data)
        else:
            cuda.MemFree(block.data)
        leave_context()
    release_context(block.gpu)


cdef bint may_touch(int gpu, Arena* arena) noexcept nogil:
    cdef unsigned flags
    cdef int is_active = True
    if arena.place != PINNED:
        return gpu == arena.place
    cuda.DevicePrimaryCtxGetState(gpu_handles[gpu], &flags, &is_active)
    return is_active


cdef void remove_fence(Arena* arena, int gpu) noexcept nogil:
    if arena.fence[gpu]:
        if enter_context(gpu) == 0:
            cuda.EventDestroy(arena.fence[gpu])
            leave_context()
        arena.fence[gpu] = NULL
        release_context(gpu)


cdef bint record_fence(Arena* arena) noexcept nogil:
    """False if the driver refuses, as it does during a graph capture."""
    cdef int gpu, result
    cdef void* event
    for gpu in range(gpu_count):
        remove_fence(arena, gpu)
        if not may_touch(gpu, arena):
            continue
        if retain_and_enter(gpu):
            return False
        result = cuda.EventCreate(&event, EVENT_SLEEPS)
        if result == 0:
            arena.fence[gpu] = event
            result = cuda.CtxRecordEvent(contexts[gpu], event)
        leave_context()
        if not arena.fence[gpu]:
            release_context(gpu)
        if result:
            remove_fence(arena, gpu)
            return False
    return True


cdef bint pass_fence(Arena* arena, bint wait) noexcept nogil:
    cdef int gpu, result
    for gpu in range(gpu_count):
        if not arena.fence[gpu]:
            continue
        if enter_context(gpu):
            return False
        result = cuda.EventSynchronize(arena.fence[gpu]) if wait else cuda.EventQuery(arena.fence[gpu])
        leave_context()
        # Any other error is the context's last: none of its work will run any more.
        if result == CUDA_NOT_READY:
            return False
        remove_fence(arena, gpu)
    return True


cdef void clear_fenced(Arena* arena) noexcept nogil:
    cdef Block* block
    while arena.fenced:
        block = arena.fenced
        arena.fenced = block.next
        block.is_exposed = False
        lock(&arena.mutex)
        arena.stats.cached -= block.capacity
        block = shelve(block)
        unlock(&arena.mutex)
        destroy_blocks(block)


cdef void recover_dropped(Arena* arena, bint wait) noexcept nogil:
    """Returns exposed blocks to the cache as their fence passes. With `wait`, all of them."""
    if arena.place == CPU or driver_is_forked:
        return
    if wait:
        lock(&arena.fence_mutex)
    elif try_lock(&arena.fence_mutex):
        return
    if pass_dropped(arena, wait):
        lock(&arena.mutex)
        arena.fenced, arena.dropped = arena.dropped, NULL
        unlock(&arena.mutex)
        arena.has_fence = False
        pass_dropped(arena, wait)
    unlock(&arena.fence_mutex)


cdef bint pass_dropped(Arena* arena, bint wait) noexcept nogil:
    if arena.fenced:
        arena.has_fence = arena.has_fence or record_fence(arena)
        if arena.has_fence and pass_fence(arena, wait):
            clear_fenced(arena)
    return not arena.fenced


cdef void free_long_dropped(Arena* arena, uint64_t epochs_kept) noexcept nogil:
    """A timer's fence could spoil a graph capture. Freeing needs none: the driver waits by itself."""
    cdef Block* stale = NULL
    cdef int gpu
    if arena.place == CPU or driver_is_forked or try_lock(&arena.fence_mutex):
        return
    lock(&arena.mutex)
    take_stale(arena, &arena.dropped, epochs_kept, &stale)
    take_stale(arena, &arena.fenced, epochs_kept, &stale)
    unlock(&arena.mutex)
    for gpu in range(0 if arena.fenced else gpu_count):
        remove_fence(arena, gpu)
    unlock(&arena.fence_mutex)
    destroy_blocks(stale)


cdef void disown_devices() noexcept nogil:
    """CUDA doesn't survive a fork, but the child may still drop what it inherited."""
    global driver_is_forked
    driver_is_forked = gpu_count > 0
    cdef int place
    for place in range(PINNED, gpu_count):
        if place != CPU:
            init_lock(&arena_of(place).mutex)
            memset(arena_of(place).cache, 0, sizeof(host_arena.cache))

pthread_atfork(NULL, NULL, disown_devices)
init_arena(&pinned_arena, PINNED)
