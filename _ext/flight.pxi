# These callbacks run on Triton's threads, or inside ServerInferAsync. They never block and never
# take the GIL.

cdef enum Fault:
    NO_FAULT
    OVERFLOWED
    OUT_OF_MEMORY
    STEP_FAILED

# When Triton's cancel flag may be set. Its ensembles and iterative sequences leak if that comes at
# the wrong moment.
cdef enum Cancelling:
    AT_ONCE
    ON_RESPONSE  # When the backend is known to hold the request.
    NEVER        # Our backend asks the call instead.

cdef struct Traits:
    Cancelling cancelling
    # An ensemble passes on no step's parameters, and adds those of a sequence even without one.
    bint drops_parameters

cdef struct Flight:
    pthread_mutex_t mutex   # Guards the next seven fields.
    Request* request        # Triton's from submit; deleted by the later of FINAL and release.
    bint is_cancelled
    bint saw_final
    bint is_answered
    bint is_released
    Fault fault
    Page page
    Ticket ticket
    Gate* gate              # NULL for a call that skipped admission.
    Event faulted
    Event finished
    Event retired
    bint is_decoupled
    Traits traits
    bint wants_labels
    bint is_cached
    int64_t pausable        # Nonzero once the model has agreed to pause at the limit.
    int64_t buffered        # Bytes in records that nobody has read.
    int64_t buffer_limit
    int64_t heaviest        # The largest record so far.

cdef Allocator* allocator   # One for the life of the process.

cdef extern from * nogil:
    """
    static __thread void *offered_block;
    """
    void* offered_block  # Where the output that our backend is asking room for already lies.


cdef void init_flight(Flight* flight, PyObject* call, Inbox* inbox) noexcept nogil:
    flight.ticket.inbox = inbox
    flight.ticket.admitted = Event(NULL, call, ADMITTED)
    flight.faulted = Event(NULL, call, FAULTED)
    flight.finished = Event(NULL, call, FINISHED)
    flight.retired = Event(NULL, call, RETIRED)


cdef void cancel_flight(Flight* flight) noexcept nogil:
    """The flight's lock is held."""
    flight.is_cancelled = True
    if flight.request and flight.traits.cancelling == AT_ONCE:
        succeeds(triton.InferenceRequestCancel(flight.request))


cdef void fault_flight(Flight* flight, Fault fault) noexcept nogil:
    """Ends the call after the responses that have come so far."""
    lock(&flight.mutex)
    if not flight.fault and not flight.saw_final:
        flight.fault = fault
        post(flight.ticket.inbox, &flight.faulted, &flight.faulted)
    unlock(&flight.mutex)


cdef void settle(Flight* flight, bint* step) noexcept nogil:
    """Notes FINAL or release, which come in either order. The flight may be gone afterwards."""
    cdef Request* request = NULL
    lock(&flight.mutex)
    step[0] = True
    if flight.is_answered and flight.is_released:
        request, flight.request = flight.request, NULL
    unlock(&flight.mutex)
    if request:
        triton.InferenceRequestDelete(request)
        post(flight.ticket.inbox, &flight.retired, &flight.retired)


cdef Event* buffer_reply(Flight* flight, Reply* reply, bint is_final) noexcept nogil:
    """The event that the reply amounts to, if any. The flight's lock is held."""
    cdef Record* record = create_record(reply, &flight.page, not flight.traits.drops_parameters)
    if not record:
        flight.fault = OUT_OF_MEMORY
        return &flight.faulted
    if is_final and flight.is_decoupled and not (
        record.error or record.output_count or record.parameter_count
    ):
        release_record(record)
        return NULL
    cdef int64_t buffered = add_atomically(&flight.buffered, record.weight)
    if buffered > flight.buffer_limit and buffered > record.weight and not record.error:
        if not read_atomically(&flight.pausable):
            release_record(record)
            flight.fault = OVERFLOWED
            cancel_flight(flight)
            return &flight.faulted
    if record.weight > flight.heaviest:
        add_atomically(&flight.heaviest, record.weight - flight.heaviest)
    if flight.wants_labels:
        flight.wants_labels = False
        record_labels(record, reply)
    record.cache_entry = entry_just_inserted if flight.is_cached else 0
    record.event.call = flight.finished.call
    return &record.event


cdef void on_response(Reply* reply, uint32_t flags, Flight* flight) noexcept nogil:
    cdef Event* event = NULL
    lock(&flight.mutex)
    # A failing ensemble can send FINAL twice.
    cdef bint is_final = flags & RESPONSE_FINAL and not flight.saw_final
    if reply and not flight.saw_final and not flight.fault:
        event = buffer_reply(flight, reply, is_final)
    if is_final:
        flight.saw_final = True
        close_page(&flight.page)
    elif event:
        # Under the lock, so that a FINAL from another thread can't overtake it.
        post(flight.ticket.inbox, event, event)
    if flight.is_cancelled and not flight.saw_final and flight.traits.cancelling == ON_RESPONSE:
        succeeds(triton.InferenceRequestCancel(flight.request))
    unlock(&flight.mutex)
    if reply:
        triton.InferenceResponseDelete(reply)
    if is_final:
        leave_gate(flight.gate, &flight.ticket)
        if event:
            event.next = &flight.finished
        post(flight.ticket.inbox, event if event else &flight.finished, &flight.finished)
        settle(flight, &flight.is_answered)


cdef void on_release(Request* request, uint32_t flags, Flight* flight) noexcept nogil:
    if flags & RELEASE_ALL:
        settle(flight, &flight.is_released)


cdef Error* on_allocate(
    Allocator* allocator, const char* name, size_t size, int memory, int64_t device, Flight* flight,
    void** data, Block** block, int* actual_memory, int64_t* actual_device,
) noexcept nogil:
    actual_memory[0] = MEMORY_CPU
    actual_device[0] = 0
    if offered_block:
        block[0] = <Block*>offered_block
        add_atomically(&block[0].references, 1)
    else:
        block[0] = take_block(&host_arena, size)
    if not block[0]:
        return shortage_error(&host_arena, name, size)
    data[0] = block[0].data
    return NULL


cdef Error* on_deallocate(
    Allocator* allocator, void* data, Block* block, size_t size, int memory, int64_t device
) noexcept nogil:
    release_block(block)
    return NULL


cdef Error* on_query(
    Allocator* allocator, Flight* flight, const char* name, size_t* size, int* memory, int64_t* device
) noexcept nogil:
    memory[0] = MEMORY_CPU
    device[0] = 0
    return NULL


cdef int create_allocator() except -1:
    check(triton.ResponseAllocatorNew(&allocator, <void*>on_allocate, <void*>on_deallocate, NULL))
    return check(triton.ResponseAllocatorSetQueryFunction(allocator, <void*>on_query))
