# Triton's response cache replays failures, and its key leaves out shapes, parameters, chosen outputs
# and reloads. So the core opens this extension as its cache, and we pass each call on to the real
# one under a serial number. A CacheIndex leads from a full digest to the number of a good response.

cdef extern from * nogil:
    """
    static __thread int64_t entry_to_look_up, entry_just_inserted;
    """
    int64_t entry_to_look_up     # Triton looks up inside ServerInferAsync.
    int64_t entry_just_inserted  # It inserts right before the response callback.

cdef struct CacheApi:
    Error* (*Initialize)(void**, const char* config) noexcept nogil
    Error* (*Finalize)(void*) noexcept nogil
    Error* (*Insert)(void*, const char* key, void* entry, void* allocator) noexcept nogil
    Error* (*Lookup)(void*, const char* key, void* entry, void* allocator) noexcept nogil

cdef CacheApi real_cache
cdef bytes cache_namespace = b""  # Other processes may share a remote cache.
cdef const char* cache_prefix = cache_namespace
cdef int64_t last_entry = 0


def wrap_cache(uintptr_t library):
    global cache_namespace, cache_prefix
    look_up(&real_cache.Initialize, "TRITONCACHE_CacheInitialize", <void*>library)
    look_up(&real_cache.Finalize, "TRITONCACHE_CacheFinalize", <void*>library)
    look_up(&real_cache.Insert, "TRITONCACHE_CacheInsert", <void*>library)
    look_up(&real_cache.Lookup, "TRITONCACHE_CacheLookup", <void*>library)
    cache_namespace = os.urandom(8).hex().encode()
    cache_prefix = cache_namespace


cdef public Error* TRITONCACHE_CacheInitialize(void** cache, const char* config) noexcept nogil:
    return real_cache.Initialize(cache, config)


cdef public Error* TRITONCACHE_CacheFinalize(void* cache) noexcept nogil:
    return real_cache.Finalize(cache)


cdef public Error* TRITONCACHE_CacheInsert(
    void* cache, const char* unsafe_key, void* entry, void* allocator
) noexcept nogil:
    global entry_just_inserted
    cdef char key[48]
    cdef int64_t number = add_atomically(&last_entry, 1)
    snprintf(key, sizeof(key), "%s:%ld", cache_prefix, number)
    # A response that doesn't fit is simply not cached.
    entry_just_inserted = number if succeeds(real_cache.Insert(cache, key, entry, allocator)) else 0
    return NULL


cdef public Error* TRITONCACHE_CacheLookup(
    void* cache, const char* unsafe_key, void* entry, void* allocator
) noexcept nogil:
    global entry_to_look_up, entry_just_inserted
    cdef char key[48]
    cdef int64_t number = entry_to_look_up
    entry_to_look_up = entry_just_inserted = 0
    if not number:
        return triton.ErrorNew(ERROR_NOT_FOUND, "not in the cache")
    snprintf(key, sizeof(key), "%s:%ld", cache_prefix, number)
    return real_cache.Lookup(cache, key, entry, allocator)


@cython.final
@cython.internal
cdef class CacheIndex:
    """The cached responses of one load of one model, the least recently used first."""

    cdef object entries
    cdef Py_ssize_t limit

    def __cinit__(self, Py_ssize_t limit):
        self.entries = collections.OrderedDict()
        self.limit = limit

    cdef int64_t find(self, bytes digest) except -1:
        number = self.entries.get(digest, 0)
        if number:
            self.entries.move_to_end(digest)
        return number

    cdef int add(self, bytes digest, int64_t number) except -1:
        self.entries[digest] = number
        if len(self.entries) > self.limit:
            self.entries.popitem(last=False)
        return 0


cdef bytes digest_of(Signature signature, list payloads, Options options):
    """Covers all that can change an answer. None for a request that is not to be cached."""
    cdef Payload payload
    cdef list layout = [signature.version]
    for payload in payloads:
        if payload.parts is not None or type(payload.owner) is Tensor:
            return None
        layout.append((payload.port.name, shape_tuple(payload.shape, payload.rank), payload.size))
    if options is not None and (options.chosen_outputs or options.parameter_pairs):
        layout += sorted(options.chosen_outputs or ()), sorted(options.parameter_pairs or ())
    digest = hashlib.sha256(repr(layout).encode())
    for payload in payloads:
        digest.update(PyMemoryView_FromMemory(<char*>payload.data, payload.size, PyBUF_READ))
    return digest.digest()
