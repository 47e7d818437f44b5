cdef enum:
    ALIGNMENT = 64
    CLASS_COUNT = 4 * 42 + 1     # Four sizes to each doubling, from 64 bytes to 256 TiB.
    MAPPED_FROM = 128 << 10      # Larger host blocks bypass malloc, so freeing one returns its pages.
    HUGE_PAGE = 2 << 20
    AT_LIMIT = -1                # Beside the driver's results, why an allocation failed.

cdef size_t NO_LIMIT = 1ULL << 62

cdef struct Block:
    Block* next                  # In its arena's cache.
    Arena* arena
    char* data
    size_t capacity
    int size_class
    int64_t references           # The last one out returns the block to its arena.
    uint64_t idle_since          # The arena's epoch when it did.
    bint is_exposed              # Streams that we don't know of may be using it.
    int gpu                      # Whose context it retains, unless it is plain host memory.
    IpcHandle* ipc               # The block's, or NULL.

cdef struct ArenaStats:
    size_t in_use
    size_t cached
    size_t peak
    size_t hits
    size_t misses

cdef struct Arena:
    pthread_mutex_t mutex
    Block* cache[CLASS_COUNT]    # Most recently used first.
    size_t cache_limit
    size_t blocks_in_use
    uint64_t epoch
    ArenaStats stats
    int place
    size_t limit                 # On `held`.
    size_t held                  # From the system: in use, cached, or being allocated or freed.
    int failure                  # Of the last allocation that failed.
    Block* dropped               # Exposed blocks that came after the fence.
    pthread_mutex_t fence_mutex  # Guards the rest. Nobody waits for it with the GIL.
    Block* fenced
    bint has_fence
    void* fence[MOST_GPUS]       # An event on each GPU that may be using the fenced blocks.

cdef void init_arena(Arena* arena, int place) noexcept nogil:
    init_lock(&arena.mutex)
    init_lock(&arena.fence_mutex)
    arena.place = place
    arena.limit = NO_LIMIT

# Never destroyed, since arrays outlive their server.
cdef Arena host_arena
init_arena(&host_arena, CPU)


cdef inline int size_class_of(size_t size) noexcept nogil:
    if size <= ALIGNMENT:
        return 0
    cdef int doubling = 63 - leading_zeros(size - 1)
    return 4 * (doubling - 6) + <int>((size - 1) >> (doubling - 2)) - 3


cdef inline size_t capacity_of(int size_class) noexcept nogil:
    return <size_t>(4 + size_class % 4) << (size_class // 4 + 4)


cdef int allocate_on_host(Block* block) noexcept nogil:
    if block.capacity < MAPPED_FROM:
        return posix_memalign(<void**>&block.data, ALIGNMENT, block.capacity)
    block.data = <char*>mmap(NULL, block.capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if block.data == MAP_FAILED:
        return ENOMEM
    if block.capacity >= HUGE_PAGE:
        madvise(block.data, block.capacity, MADV_HUGEPAGE)
    return 0


cdef void destroy_blocks(Block* block) noexcept nogil:
    cdef Block* following
    while block:
        following = block.next
        if block.arena.place != CPU:
            free_on_device(block)
        elif block.capacity < MAPPED_FROM:
            free(block.data)
        else:
            munmap(block.data, block.capacity)
        lock(&block.arena.mutex)
        block.arena.held -= block.capacity
        unlock(&block.arena.mutex)
        free(block)
        block = following


cdef inline void count_in_use(Block* block) noexcept nogil:
    cdef Arena* arena = block.arena
    arena.blocks_in_use += 1
    arena.stats.in_use += block.capacity
    arena.stats.peak = max(arena.stats.peak, arena.stats.in_use)
    block.next = NULL
    block.references = 1


cdef Block* create_block(Arena* arena, int size_class) noexcept nogil:
    cdef size_t capacity = capacity_of(size_class)
    lock(&arena.mutex)
    cdef bint fits = arena.held + capacity <= arena.limit
    if fits:
        arena.held += capacity
    else:
        arena.failure = AT_LIMIT
    unlock(&arena.mutex)
    if not fits:
        return NULL

    cdef int failure = CUDA_OUT_OF_MEMORY
    cdef Block* block = <Block*>calloc(1, sizeof(Block))
    if block:
        block.arena = arena
        block.size_class = size_class
        block.capacity = capacity
        failure = allocate_on_host(block) if arena.place == CPU else allocate_on_device(block)
    lock(&arena.mutex)
    if failure:
        arena.held -= capacity
        arena.failure = failure
        free(block)
        block = NULL
    else:
        arena.stats.misses += 1
        count_in_use(block)
    unlock(&arena.mutex)
    return block


cdef inline Block* reuse_block(Arena* arena, int size_class) noexcept nogil:
    lock(&arena.mutex)
    cdef Block* block = arena.cache[size_class]
    if block:
        arena.cache[size_class] = block.next
        arena.stats.cached -= block.capacity
        arena.stats.hits += 1
        count_in_use(block)
    unlock(&arena.mutex)
    return block


cdef Block* find_block(Arena* arena, int size_class) noexcept nogil:
    """After a miss: a dropped block, a new one, or a new one in the room that the cache took."""
    cdef Block* block = NULL
    cdef int attempt
    for attempt in range(4):  # Other threads may fill the cache again, or still be freeing theirs.
        recover_dropped(arena, attempt > 0)
        block = reuse_block(arena, size_class)
        if not block:
            if attempt:
                trim_arena(arena, 0)
            block = create_block(arena, size_class)
        if block:
            break
    return block


cdef Block* take_block(Arena* arena, size_t size) noexcept nogil:
    """A block with one reference, or NULL when there is no memory."""
    cdef int size_class = size_class_of(size)
    if size_class >= CLASS_COUNT:
        return NULL
    cdef Block* block = reuse_block(arena, size_class)
    return block if block else find_block(arena, size_class)


cdef Block* take_cached_block(Arena* arena, size_t size) noexcept nogil:
    """Like `take_block`, but NULL where that would have to allocate or wait."""
    cdef int size_class = size_class_of(size)
    if size_class >= CLASS_COUNT:
        return NULL
    cdef Block* block = reuse_block(arena, size_class)
    if not block:
        recover_dropped(arena, False)
        block = reuse_block(arena, size_class)
    return block


cdef inline Block* shelve(Block* block) noexcept nogil:
    """Caches a block, or returns it if there is no room. Its arena's lock is held."""
    cdef Arena* arena = block.arena
    if arena.stats.cached + block.capacity > arena.cache_limit:
        block.next = NULL
        return block
    arena.stats.cached += block.capacity
    block.idle_since = arena.epoch
    block.next = arena.cache[block.size_class]
    arena.cache[block.size_class] = block
    return NULL


cdef void release_block(Block* block) noexcept nogil:
    if not block or add_atomically(&block.references, -1):
        return
    cdef Arena* arena = block.arena
    cdef bint nobody_will_recover = False
    lock(&arena.mutex)
    arena.blocks_in_use -= 1
    arena.stats.in_use -= block.capacity
    if block.is_exposed:
        arena.stats.cached += block.capacity
        block.idle_since = arena.epoch
        block.next = arena.dropped
        arena.dropped = block
        block = NULL
        nobody_will_recover = not arena.cache_limit
    else:
        block = shelve(block)
    unlock(&arena.mutex)
    destroy_blocks(block)
    if nobody_will_recover:
        recover_dropped(arena, True)


cdef void take_stale(Arena* arena, Block** link, uint64_t epochs_kept, Block** stale) noexcept nogil:
    """Moves the blocks that sat idle through that many epochs off a list, whose newest come first."""
    cdef Block* block
    while link[0] and arena.epoch - link[0].idle_since < epochs_kept:
        link = &link[0].next
    while link[0]:
        block = link[0]
        link[0] = block.next
        arena.stats.cached -= block.capacity
        block.next = stale[0]
        stale[0] = block


cdef bint trim_arena(Arena* arena, uint64_t epochs_kept) noexcept nogil:
    """Starts an epoch, and frees the cached blocks that sat idle through the last `epochs_kept`."""
    cdef Block* stale = NULL
    cdef int size_class
    lock(&arena.mutex)
    for size_class in range(CLASS_COUNT):
        take_stale(arena, &arena.cache[size_class], epochs_kept, &stale)
    arena.epoch += 1
    unlock(&arena.mutex)
    destroy_blocks(stale)
    return stale != NULL


cdef void empty_arena(Arena* arena) noexcept nogil:
    recover_dropped(arena, True)
    trim_arena(arena, 0)


cdef void set_limits(Arena* arena, size_t limit, size_t cache_limit) noexcept nogil:
    lock(&arena.mutex)
    arena.limit = limit
    arena.cache_limit = cache_limit
    unlock(&arena.mutex)


cdef void reset_stats(Arena* arena) noexcept nogil:
    lock(&arena.mutex)
    arena.stats.hits = arena.stats.misses = 0
    arena.stats.peak = arena.stats.in_use
    unlock(&arena.mutex)


cdef size_t blocks_in_use() noexcept nogil:
    cdef size_t count = 0
    cdef int place
    for place in range(PINNED, gpu_count):
        lock(&arena_of(place).mutex)
        count += arena_of(place).blocks_in_use
        unlock(&arena_of(place).mutex)
    return count


cdef void describe_shortage(char* text, size_t room, Arena* arena, const char* what, size_t size) noexcept nogil:
    cdef char kind[16]
    cdef char cause[80]
    lock(&arena.mutex)
    cdef size_t in_use = arena.stats.in_use
    cdef int failure = arena.failure if size_class_of(size) < CLASS_COUNT else CUDA_OUT_OF_MEMORY
    unlock(&arena.mutex)
    cdef const char* option = "gpu"
    snprintf(kind, sizeof(kind), "cuda:%d", arena.place)
    if arena.place < 0:
        option = b"host" if arena.place == CPU else b"pinned"
        snprintf(kind, sizeof(kind), "%s", option)
    if failure == AT_LIMIT:
        snprintf(cause, sizeof(cause), "the cap is %zu (%s_limit)", arena.limit, option)
    elif arena.place == CPU:
        snprintf(cause, sizeof(cause), "the system has no more")
    else:
        snprintf(cause, sizeof(cause), "the driver gave %s", result_name(failure))
    snprintf(
        text, room, "out of %s memory: %.200s needs %zu bytes, %zu are in use, and %s",
        kind, what, size, in_use, cause,
    )


cdef Error* shortage_error(Arena* arena, const char* output, size_t size) noexcept nogil:
    cdef char what[100]
    cdef char message[400]
    snprintf(what, sizeof(what), "output '%.80s'", output)
    describe_shortage(message, sizeof(message), arena, what, size)
    return triton.ErrorNew(ERROR_UNAVAILABLE, message)


# A forked child may drop arrays, so it must not inherit a lock that another thread held.
cdef void lock_arenas() noexcept nogil:
    lock(&host_arena.mutex)

cdef void unlock_arenas() noexcept nogil:
    unlock(&host_arena.mutex)

pthread_atfork(lock_arenas, unlock_arenas, unlock_arenas)


@cython.final
@cython.freelist(256)
@cython.internal
cdef class Buffer:
    """One reference on a block. It is the base of the arrays that lie there."""

    cdef Block* block

    def __dealloc__(self):
        if self.block and self.block.is_exposed:
            with nogil:  # With no server, this waits for the GPU.
                release_block(self.block)
        else:
            release_block(self.block)


cdef inline Buffer share_block(Block* block):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    add_atomically(&block.references, 1)
    buffer.block = block
    return buffer


cdef Buffer new_buffer(size_t size, int place=CPU, str what="an array"):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef Arena* arena = &host_arena
    cdef char message[400]
    if place == CPU:
        buffer.block = take_block(arena, size)
    else:
        arena = open_arena(place)
        with nogil:
            buffer.block = take_block(arena, size)
    if not buffer.block:
        describe_shortage(message, sizeof(message), arena, what.encode(), size)
        raise UnavailableError(text_of(message))
    return buffer
