# Triton's hooks for custom batching. They change no batch: they are how we learn which thread is a
# model's batcher. They run under a lock that a submit takes, so they must not wait for the GIL.

cdef extern from * nogil:
    """
    static __thread int batcher_id;
    """
    int batcher_id  # Zero on the thread that loads the model, which also begins a batch.


cdef TritonThread batcher_of(loaded):
    """It lasts as long as the loaded model, and so outlives the batcher."""
    return vars(loaded).setdefault("_batcher", TritonThread())


cdef public Error* TRITONBACKEND_ModelBatcherInitialize(int64_t** id, Model* model) noexcept with gil:
    cdef void* state
    backend.ModelState(model, &state)
    cdef TritonThread thread = batcher_of(<object>state)
    id[0] = &thread.id
    return NULL


cdef public Error* TRITONBACKEND_ModelBatchIncludeRequest(Request* request, void* batch, cbool* belongs) noexcept nogil:
    global batcher_id
    batcher_id = batcher_id or gettid()
    belongs[0] = True
    return NULL


cdef public Error* TRITONBACKEND_ModelBatchInitialize(int64_t* id, void** batch) noexcept nogil:
    if id != NULL and batcher_id != 0 and read_atomically(id) == 0:
        add_atomically(id, batcher_id)
    return NULL


cdef public Error* TRITONBACKEND_ModelBatchFinalize(void* batch) noexcept nogil:
    return NULL


cdef public Error* TRITONBACKEND_ModelBatcherFinalize(int64_t* id) noexcept nogil:
    return NULL
