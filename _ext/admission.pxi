cdef struct Ticket:
    Event admitted  # Posted when a ticket that had to wait gets its turn.
    Inbox* inbox
    Ticket* before
    Ticket* after
    size_t size
    bint is_queued

cdef struct Gate:
    pthread_mutex_t mutex
    size_t requests
    size_t bytes
    size_t waiting
    size_t max_requests
    size_t max_bytes
    size_t max_waiting
    Ticket* first
    Ticket* last

cdef enum Entry:
    ENTERED
    QUEUED
    REFUSED


cdef inline bint has_room(Gate* gate, Ticket* ticket) noexcept nogil:
    # A request above the byte limit runs alone.
    return not gate.requests or (
        gate.requests < gate.max_requests and gate.bytes + ticket.size <= gate.max_bytes
    )


cdef Entry enter_gate(Gate* gate, Ticket* ticket) noexcept nogil:
    cdef Entry entry = QUEUED
    lock(&gate.mutex)
    if not gate.first and has_room(gate, ticket):
        gate.requests += 1
        gate.bytes += ticket.size
        entry = ENTERED
    elif gate.waiting >= gate.max_waiting:
        entry = REFUSED
    else:
        ticket.is_queued = True
        ticket.before = gate.last
        if gate.last:
            gate.last.after = ticket
        else:
            gate.first = ticket
        gate.last = ticket
        gate.waiting += 1
    unlock(&gate.mutex)
    return entry


cdef void unqueue(Gate* gate, Ticket* ticket) noexcept nogil:
    if ticket.before:
        ticket.before.after = ticket.after
    else:
        gate.first = ticket.after
    if ticket.after:
        ticket.after.before = ticket.before
    else:
        gate.last = ticket.before
    ticket.is_queued = False
    gate.waiting -= 1


cdef void admit_waiting(Gate* gate) noexcept nogil:
    cdef Ticket* ticket
    while gate.first and has_room(gate, gate.first):
        ticket = gate.first
        unqueue(gate, ticket)
        gate.requests += 1
        gate.bytes += ticket.size
        post(ticket.inbox, &ticket.admitted, &ticket.admitted)


cdef void leave_gate(Gate* gate, Ticket* ticket) noexcept nogil:
    """Returns a slot. Triton's thread does it, so that a stalled loop holds up no other."""
    if not gate:
        return
    lock(&gate.mutex)
    gate.requests -= 1
    gate.bytes -= ticket.size
    admit_waiting(gate)
    unlock(&gate.mutex)


cdef bint leave_queue(Gate* gate, Ticket* ticket) noexcept nogil:
    """False if the ticket's turn has already come."""
    lock(&gate.mutex)
    cdef bint was_queued = ticket.is_queued
    if was_queued:
        unqueue(gate, ticket)
        admit_waiting(gate)
    unlock(&gate.mutex)
    return was_queued


@cython.final
cdef class Admission:
    """Bounds one model's requests in flight, across its versions and reloads and all loops."""

    cdef Gate gate

    def __cinit__(self, size_t max_requests, size_t max_bytes, max_waiting):
        init_lock(&self.gate.mutex)
        self.gate.max_requests = max_requests
        self.gate.max_bytes = max_bytes
        self.gate.max_waiting = <size_t>-1 if max_waiting is None else max_waiting

    def load(self):
        """The requests in flight, their bytes, and the requests that wait."""
        lock(&self.gate.mutex)
        cdef Gate gate = self.gate
        unlock(&self.gate.mutex)
        return gate.requests, gate.bytes, gate.waiting
