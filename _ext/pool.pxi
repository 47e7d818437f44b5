cdef enum:
    ALIGNMENT = 64
    CLASS_COUNT = 4 * 42 + 1     # Four sizes to each doubling, from 64 bytes to 256 TiB.
    MAPPED_FROM = 128 << 10      # Larger host blocks bypass malloc, so freeing one returns its pages.
    HUGE_PAGE = 2 << 20

cdef struct Block:
    Block* next                  # In its arena's cache.
    Arena* arena
    char* data
    size_t capacity
    int size_class
    int64_t references           # The last one out returns the block to its arena.
    uint64_t idle_since          # The arena's epoch when it did.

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

# Never destroyed, since arrays outlive their server.
cdef Arena host_arena
init_lock(&host_arena.mutex)


cdef inline int size_class_of(size_t size) noexcept nogil:
    if size <= ALIGNMENT:
        return 0
    cdef int doubling = 63 - leading_zeros(size - 1)
    return 4 * (doubling - 6) + <int>((size - 1) >> (doubling - 2)) - 3


cdef inline size_t capacity_of(int size_class) noexcept nogil:
    return <size_t>(4 + size_class % 4) << (size_class // 4 + 4)


cdef char* allocate_host(size_t capacity) noexcept nogil:
    cdef void* data = NULL
    if capacity < MAPPED_FROM:
        return NULL if posix_memalign(&data, ALIGNMENT, capacity) else <char*>data
    data = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if data == MAP_FAILED:
        return NULL
    if capacity >= HUGE_PAGE:
        madvise(data, capacity, MADV_HUGEPAGE)
    return <char*>data


cdef void destroy_blocks(Block* block) noexcept nogil:
    cdef Block* following
    while block:
        following = block.next
        if block.capacity < MAPPED_FROM:
            free(block.data)
        else:
            munmap(block.data, block.capacity)
        free(block)
        block = following


cdef Block* create_block(Arena* arena, int size_class) noexcept nogil:
    cdef Block* block = <Block*>calloc(1, sizeof(Block))
    if not block:
        return NULL
    block.arena = arena
    block.size_class = size_class
    block.capacity = capacity_of(size_class)
    block.data = allocate_host(block.capacity)
    if not block.data:
        trim_arena(arena, 0)
        block.data = allocate_host(block.capacity)
    if not block.data:
        free(block)
        return NULL
    return block


cdef Block* take_block(Arena* arena, size_t size) noexcept nogil:
    """A block with one reference, or NULL when there is no memory."""
    cdef int size_class = size_class_of(size)
    if size_class >= CLASS_COUNT:
        return NULL
    lock(&arena.mutex)
    cdef Block* block = arena.cache[size_class]
    if block:
        arena.cache[size_class] = block.next
        arena.stats.cached -= block.capacity
        arena.stats.hits += 1
    else:
        unlock(&arena.mutex)
        block = create_block(arena, size_class)
        if not block:
            return NULL
        lock(&arena.mutex)
        arena.stats.misses += 1
    arena.blocks_in_use += 1
    arena.stats.in_use += block.capacity
    arena.stats.peak = max(arena.stats.peak, arena.stats.in_use)
    unlock(&arena.mutex)
    block.next = NULL
    block.references = 1
    return block


cdef void release_block(Block* block) noexcept nogil:
    if not block or add_atomically(&block.references, -1):
        return
    cdef Arena* arena = block.arena
    lock(&arena.mutex)
    arena.blocks_in_use -= 1
    arena.stats.in_use -= block.capacity
    if arena.stats.cached + block.capacity <= arena.cache_limit:
        arena.stats.cached += block.capacity
        block.idle_since = arena.epoch
        block.next = arena.cache[block.size_class]
        arena.cache[block.size_class] = block
        block = NULL
    unlock(&arena.mutex)
    destroy_blocks(block)


cdef bint trim_arena(Arena* arena, uint64_t epochs_kept) noexcept nogil:
    """Starts an epoch, and frees the cached blocks that sat idle through the last `epochs_kept`."""
    cdef Block* stale = NULL
    cdef Block* block
    cdef Block** link
    cdef int size_class
    lock(&arena.mutex)
    arena.epoch += 1
    for size_class in range(CLASS_COUNT):
        link = &arena.cache[size_class]
        while link[0] and arena.epoch - link[0].idle_since <= epochs_kept:
            link = &link[0].next
        while link[0]:
            block = link[0]
            link[0] = block.next
            arena.stats.cached -= block.capacity
            block.next = stale
            stale = block
    unlock(&arena.mutex)
    destroy_blocks(stale)
    return stale != NULL


cdef size_t blocks_in_use() noexcept nogil:
    lock(&host_arena.mutex)
    cdef size_t count = host_arena.blocks_in_use
    unlock(&host_arena.mutex)
    return count


# A forked child may drop arrays, so it must not inherit a lock that another thread held.
cdef void lock_arenas() noexcept nogil:
    lock(&host_arena.mutex)

cdef void unlock_arenas() noexcept nogil:
    unlock(&host_arena.mutex)

pthread_atfork(lock_arenas, unlock_arenas, unlock_arenas)


def reset_pool(size_t cache_limit):
    """Empties the cache, bounds it, and starts the statistics anew."""
    with nogil:
        lock(&host_arena.mutex)
        host_arena.cache_limit = cache_limit
        host_arena.stats.hits = host_arena.stats.misses = 0
        host_arena.stats.peak = host_arena.stats.in_use
        unlock(&host_arena.mutex)
        trim_arena(&host_arena, 0)


def trim_pool(uint64_t epochs_kept):
    with nogil:
        if trim_arena(&host_arena, epochs_kept):
            malloc_trim(0)


def pool_stats():
    lock(&host_arena.mutex)
    cdef ArenaStats stats = host_arena.stats
    unlock(&host_arena.mutex)
    return {"cpu": stats}


@cython.final
@cython.freelist(256)
cdef class Buffer:
    """One reference on a block. It is the base of the arrays that lie there."""

    cdef Block* block

    def __dealloc__(self):
        release_block(self.block)


cdef inline Buffer share_block(Block* block):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    add_atomically(&block.references, 1)
    buffer.block = block
    return buffer


cdef Buffer new_buffer(size_t size):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.block = take_block(&host_arena, size)
    if not buffer.block:
        raise UnavailableError(f"out of host memory: {size:,} more bytes are needed")
    return buffer
