cdef enum:
    TRACE_TIMESTAMPS = 4
    TRACE_TENSORS = 8
    ACTIVITY_REQUEST_START = 0
    ACTIVITY_CUSTOM = 10

cdef struct TraceEntry:  # Followed by its text, its shape and its data.
    uint64_t id
    uint64_t parent
    uint64_t time
    int64_t version
    int activity
    int datatype         # Zero unless it is a tensor.
    size_t text_size
    size_t rank
    size_t data_size

# What a request and its ensemble's steps report. Triton reports nothing after it has both answered
# and released the request, though it may release the trace itself later.
cdef struct TraceBuffer:
    pthread_mutex_t mutex
    char* data
    size_t size
    size_t capacity

cdef extern from * nogil:
    """
    static __thread void *unclaimed_trace;
    """
    void* unclaimed_trace  # Triton releases the trace of a refused request only if it got that far.


cdef void append_entry(
    TraceBuffer* buffer, void* trace, TraceEntry entry, const char* text, const int64_t* shape, const void* data
) noexcept nogil:
    triton.InferenceTraceId(trace, &entry.id)
    triton.InferenceTraceParentId(trace, &entry.parent)
    entry.text_size = strlen(text) + 1
    cdef size_t size = entry_size(&entry)
    cdef char* cursor
    lock(&buffer.mutex)
    if buffer.size + size > buffer.capacity:
        cursor = <char*>realloc(buffer.data, 2 * buffer.size + size + 640)
        if not cursor:
            unlock(&buffer.mutex)
            return
        buffer.data, buffer.capacity = cursor, 2 * buffer.size + size + 640
    cursor = buffer.data + buffer.size
    buffer.size += size
    stash(&cursor, &entry, sizeof(entry))
    stash(&cursor, text, entry.text_size)
    stash(&cursor, shape, entry.rank * sizeof(int64_t))
    stash(&cursor, data, entry.data_size)
    unlock(&buffer.mutex)


cdef inline size_t entry_size(TraceEntry* entry) noexcept nogil:
    return (
        padded(sizeof(TraceEntry)) + padded(entry.text_size) + padded(entry.rank * sizeof(int64_t))
        + padded(entry.data_size)
    )


cdef void on_activity(void* trace, int activity, uint64_t time, TraceBuffer* buffer) noexcept nogil:
    cdef TraceEntry entry = TraceEntry(0, 0, time, 0, activity, 0, 0, 0, 0)
    cdef const char* text = ""
    if activity == ACTIVITY_REQUEST_START:
        triton.InferenceTraceModelName(trace, &text)
        triton.InferenceTraceModelVersion(trace, &entry.version)
    elif activity == ACTIVITY_CUSTOM:
        triton.InferenceTraceContext(trace, &text)  # JSON, from each activity's time to its name.
    append_entry(buffer, trace, entry, text, NULL, NULL)


cdef void on_tensor(
    void* trace, int activity, const char* name, int datatype, const void* data, size_t size,
    const int64_t* shape, uint64_t rank, int memory, int64_t device, TraceBuffer* buffer,
) noexcept nogil:
    if memory != MEMORY_GPU and (data or not size):
        append_entry(buffer, trace, TraceEntry(0, 0, 0, 0, activity, datatype, 0, rank, size), name, shape, data)


cdef void on_trace_release(void* trace, void* gone_by_now) noexcept nogil:
    global unclaimed_trace
    if trace == unclaimed_trace:
        unclaimed_trace = NULL
    triton.InferenceTraceDelete(trace)


@cython.final
@cython.freelist(256)
cdef class TraceLog:
    """The raw events of one traced request, which `asynctriton.Trace` reads when it is asked."""

    cdef TraceBuffer buffer
    cdef object tracing
    cdef object context  # The caller's, in which the handler runs.
    cdef readonly str request_id
    cdef readonly object error

    def __cinit__(self):
        live.traces += 1

    def __dealloc__(self):
        free(self.buffer.data)
        live.traces -= 1

    cdef void* create_trace(self) except NULL:
        global unclaimed_trace
        cdef int level = TRACE_TIMESTAMPS | (TRACE_TENSORS if self.tracing.tensors else 0)
        check(triton.InferenceTraceTensorNew(
            &unclaimed_trace, level, 0, <void*>on_activity, <void*>on_tensor, <void*>on_trace_release, &self.buffer
        ))
        return unclaimed_trace

    def deliver(self, ignored):
        tracing, self.tracing, self.context = self.tracing, None, None
        tracing.deliver(self)

    def events(self):
        """Each as (trace, parent, activity, time, text, version, array)."""
        cdef list events = []
        cdef size_t offset = 0
        cdef TraceEntry* entry
        cdef const char* text
        cdef const char* shape
        cdef Buffer copy
        while offset < self.buffer.size:
            entry = <TraceEntry*>(self.buffer.data + offset)
            offset += entry_size(entry)
            text = <char*>entry + padded(sizeof(TraceEntry))
            array = None
            if entry.datatype:
                shape = text + padded(entry.text_size)
                copy = new_buffer(entry.data_size)
                memcpy(copy.block.data, shape + padded(entry.rank * sizeof(int64_t)), entry.data_size)
                array = to_numpy(
                    None, text_of(text), entry.datatype, <int64_t*>shape, entry.rank,
                    copy, copy.block.data, entry.data_size, False,
                )
            events.append((entry.id, entry.parent, entry.activity, entry.time, text_of(text), entry.version, array))
        return events


cdef TraceLog begin_trace(tracing, str request_id):
    cdef TraceLog log = TraceLog.__new__(TraceLog)
    log.tracing = tracing
    log.context = PyContext_CopyCurrent()
    log.request_id = request_id
    return log
