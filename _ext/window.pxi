cdef enum:
    BURST_NS = 100_000   # How long a request may wait for others to be started with.
    FILL_NS = 2_000_000  # How long a slow source may keep the loop.


@cython.final
@cython.freelist(256)
@cython.internal
cdef class Slot:
    """One request of a window, and the callback of its call."""

    cdef Window window
    cdef object call     # A Call or a SplitCall. None once it is over, and if it was refused.
    cdef object outcome  # Then its Response or its error.
    cdef object position
    cdef int64_t weight

    def __call__(self, ignored):
        window, self.window = self.window, None
        if window is None:
            return  # The window has closed.
        call, self.call = self.call, None
        if call is not None:
            try:
                self.outcome = (<Call>call).result() if type(call) is Call else call.result()
            except (TritonError, TimeoutError) as error:
                self.outcome = error.with_traceback(None)
        self.outcome.position = self.position
        window.arrive(self)


@cython.final
cdef class Window:
    """The requests of a `map` that have been read, until their outcomes are taken.

    Each takes up one unit of `room`, or up to `heaviest` if it has many rows or bytes.
    """

    cdef Dispatcher dispatcher
    cdef object model
    cdef dict keywords
    cdef object split  # Makes a SplitCall of a request, or gives None if its rows are few enough.
    cdef bint is_ordered
    cdef int64_t batch, burst, heaviest, rows_per_unit, bytes_per_unit

    cdef list unstarted
    cdef uint64_t last_added, last_flushed
    cdef dict running   # Slots by position.
    cdef dict finished  # Slots by their turn to be taken.
    cdef int64_t read, arrived, taken
    cdef int64_t in_hand  # The room of the last outcome, freed when the next is asked for.
    cdef readonly int64_t room
    cdef public object reader  # A future, set when the next outcome arrives.

    def __cinit__(
        self, Dispatcher dispatcher not None, model, dict keywords not None, split, *, bint ordered,
        int64_t batch, int64_t room, int64_t heaviest, int64_t rows_per_unit, int64_t bytes_per_unit,
    ):
        self.dispatcher = dispatcher
        self.model = model
        self.keywords = keywords
        self.split = split
        self.is_ordered = ordered
        self.batch = batch
        self.room = room
        self.burst = room // 4
        self.heaviest = heaviest
        self.rows_per_unit = max(1, rows_per_unit)
        self.bytes_per_unit = max(1, bytes_per_unit)
        self.unstarted = []
        self.running = {}
        self.finished = {}

    @property
    def is_empty(self):
        return self.taken == self.read

    def fill(self, source):
        """Starts requests while there is room and time. Says whether the iterator may have more."""
        self.last_flushed = now_ns()
        cdef uint64_t deadline = self.last_flushed + FILL_NS
        try:
            while self.room > 0 and self.last_added < deadline:
                request = next(source, self)
                if request is self:
                    return False
                self.add(request)
            return True
        finally:
            self.flush()

    cpdef bint add(self, request) except -1:
        """Checks and copies a request. Says whether it is the first that waits for `flush`."""
        cdef Slot slot = Slot.__new__(Slot)
        slot.weight = 1
        try:
            slot.call = self.prepared(request)
            slot.weight = self.weight_of(<Call>slot.call) if type(slot.call) is Call else self.heaviest
        except TritonError as error:
            slot.outcome = error.with_traceback(None)
        slot.window = self
        slot.position = self.read
        self.running[slot.position] = slot
        self.unstarted.append(slot)
        self.read += 1
        self.room -= slot.weight
        self.last_added = now_ns()
        if self.last_added - self.last_flushed > BURST_NS:
            self.flush()
        return len(self.unstarted) == 1

    cpdef flush(self):
        """Starts requests back to back: one at a time, each would have to wake Triton's thread."""
        cdef Slot slot
        slots, self.unstarted = self.unstarted, []
        for slot in slots:
            if slot.call is not None:
                try:
                    if type(slot.call) is Call:
                        (<Call>slot.call).start()
                    else:
                        slot.call.start()
                    slot.call.on_done(slot)
                    continue
                except TritonError as error:
                    slot.call = None
                    slot.outcome = error.with_traceback(None)
            # Through the loop, or an endless source of bad requests would never let go of it.
            get_running_loop().call_soon(slot, None)
        self.last_flushed = now_ns()

    cdef object prepared(self, request):
        cdef Call call
        if self.batch and has_more_rows(request, self.batch):  # Not copied just to be refused.
            return self.split(request)
        if self.keywords:
            call = (<object>self.dispatcher).call(self.model, request, **self.keywords)
        else:
            call = self.dispatcher.call(self.model, request)
        try:
            call.prepare(True)
        except InvalidArgumentError:
            if not self.batch or (parts := self.split(request)) is None:
                raise
            return parts
        return call

    cdef int64_t weight_of(self, Call call) except -1:
        cdef Payload payload
        cdef int64_t rows = 0, size = 0
        for payload in call.payloads:
            size += payload.size
            if payload.port.has_rows:
                rows = payload.shape[0]
        return min(self.heaviest, max(1, rows // self.rows_per_unit, size // self.bytes_per_unit))

    cdef int arrive(self, Slot slot) except -1:
        del self.running[slot.position]
        turn = slot.position if self.is_ordered else self.arrived
        self.arrived += 1
        self.finished[turn] = slot
        if self.reader is not None and turn == self.taken:
            self.wake()
        return 0

    cpdef wake(self):
        reader, self.reader = self.reader, None
        if reader is not None and not reader.done() and not reader.get_loop().is_closed():
            reader.set_result(None)

    def release(self):
        """Frees the room of the last outcome, and says whether it is time to read more."""
        self.room += self.in_hand
        self.in_hand = 0
        return self.room > self.burst or (self.room > 0 and self.taken not in self.finished)

    def take(self):
        """The next outcome, or None if it has yet to arrive."""
        cdef Slot slot = self.finished.pop(self.taken, None)
        if slot is None:
            return None
        self.taken += 1
        self.in_hand += slot.weight
        return slot.outcome

    def close(self):
        """Cancels the requests that run, and drops the outcomes that wait."""
        cdef Slot slot
        running, self.running = self.running, {}
        for slot in running.values():
            slot.window = None
            call, slot.call = slot.call, None
            if call is not None:
                call.cancel()
        self.unstarted.clear()
        self.finished.clear()
        self.taken = self.read
        self.room = self.in_hand = 0
        self.wake()


cdef bint has_more_rows(request, int64_t rows) except -1:
    if type(request) is not dict or not request:
        return False
    for value in (<dict>request).values():
        if not PyArray_CheckExact(value) or cnp.PyArray_NDIM(<cnp.ndarray>value) == 0:
            return False
        if cnp.PyArray_DIM(<cnp.ndarray>value, 0) <= rows:
            return False
    return True
