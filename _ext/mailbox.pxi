cdef enum EventKind:
    ADMITTED   # It is this request's turn.
    RESPONDED  # The event is the head of a Record.
    FAULTED    # Responses from here on were dropped.
    FINISHED   # No more responses will come.
    RETIRED    # Triton has let go of the request and its inputs.

cdef struct Event:
    Event* next
    PyObject* call  # Borrowed: the dispatcher holds each call until its RETIRED event.
    EventKind kind

cdef struct Inbox:
    pthread_mutex_t mutex
    Event* first
    Event* last
    uint64_t since      # When `first` came.
    int fd
    int64_t references  # The mailbox's, and one for each thread that is about to write to `fd`.


cdef void release_inbox(Inbox* inbox) noexcept nogil:
    if not add_atomically(&inbox.references, -1):
        close(inbox.fd)
        free(inbox)


cdef void post(Inbox* inbox, Event* first, Event* last) noexcept nogil:
    """Appends a chain of events, from any thread. Only the first since the last drain wakes the loop."""
    last.next = NULL
    lock(&inbox.mutex)
    cdef bint was_empty = not inbox.first
    if was_empty:
        inbox.first = first
        inbox.since = now_ns()
        add_atomically(&inbox.references, 1)
    else:
        inbox.last.next = first
    inbox.last = last
    unlock(&inbox.mutex)
    if was_empty:
        eventfd_write(inbox.fd, 1)
        release_inbox(inbox)


cdef uint64_t unread_since(Inbox* inbox) noexcept nogil:
    lock(&inbox.mutex)
    cdef uint64_t since = inbox.since if inbox.first else 0
    unlock(&inbox.mutex)
    return since


@cython.final
@cython.freelist(256)
@cython.internal
cdef class Waiter:
    """As much of a future as a task needs.

    The mailbox resumes the task itself. A real future would spend another turn of the loop on it.
    """

    cdef public bint _asyncio_future_blocking
    cdef readonly object _loop
    cdef object callback
    cdef object context
    cdef object cancellation  # The CancelledError that the task is to get.
    cdef bint is_done

    def get_loop(self):
        return self._loop

    def add_done_callback(self, callback, *, context=None):
        self.callback = callback
        self.context = context

    def done(self):
        return self.is_done

    def cancelled(self):
        return self.cancellation is not None

    def cancel(self, msg=None):
        if self.is_done:
            return False
        self.is_done = True
        self.cancellation = asyncio.CancelledError() if msg is None else asyncio.CancelledError(msg)
        self._loop.call_soon(self.resume)
        return True

    def result(self):
        cancellation, self.cancellation = self.cancellation, None
        if cancellation is not None:
            raise cancellation

    cpdef resume(self):
        callback, self.callback = self.callback, None
        if callback is None:
            return
        if self.context is None:
            callback(self)
            return
        PyContext_Enter(self.context)
        try:
            callback(self)
        finally:
            PyContext_Exit(self.context)


@cython.final
@cython.internal
cdef class Mailbox:
    """Carries events from Triton's threads to one event loop, or to whichever blocked thread borrows it."""

    cdef Inbox* inbox
    cdef object loop     # None if it is for borrowing.
    cdef Event* backlog  # Taken from the inbox, and not yet handled.
    cdef Event* backlog_end
    cdef list ready      # Waiters to resume.
    cdef bint will_resume
    cdef bint will_yield # A model's thread waits for this core.
    cdef bint is_closed

    def __cinit__(self, loop):
        # Not os.eventfd, which lets other threads run between a borrower's checks and its claim.
        cdef int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if fd < 0:
            PyErr_SetFromErrno(OSError)
        self.inbox = <Inbox*>calloc(1, sizeof(Inbox))
        if not self.inbox:
            close(fd)
            raise MemoryError
        init_lock(&self.inbox.mutex)
        self.inbox.fd = fd
        self.inbox.references = 1
        self.loop = loop
        self.ready = []
        if loop is not None:
            # In an empty context, or the reader would keep the first caller's variables alive.
            contextvars.Context().run(loop.add_reader, fd, self.drain)
        live.mailboxes += 1

    def __dealloc__(self):
        if self.inbox:
            release_inbox(self.inbox)

    cdef int collect(self) except -1:
        """Hands each event to its call. Any thread may do this for a loop that isn't running."""
        cdef Event* event
        lock(&self.inbox.mutex)
        if self.inbox.first:
            if self.backlog:
                self.backlog_end.next = self.inbox.first
            else:
                self.backlog = self.inbox.first
            self.backlog_end = self.inbox.last
            self.inbox.first = NULL
        unlock(&self.inbox.mutex)
        while self.backlog:
            event = self.backlog
            self.backlog = event.next
            fetch_record(self.backlog)
            call = <Call>event.call
            call.handle(event)
        return 0

    cdef void put_back(self, Event* first, Event* last) noexcept:
        """Has `collect`, which is running, handle a chain of events next."""
        last.next = self.backlog
        if not self.backlog:
            self.backlog_end = last
        self.backlog = first

    cdef int wake(self, Waiter waiter) except -1:
        waiter.is_done = True
        self.ready.append(waiter)
        self.signal()
        return 0

    cdef int call_soon(self, callback, context) except -1:
        cdef Waiter waiter = Waiter.__new__(Waiter)
        waiter.callback = callback
        waiter.context = context
        return self.wake(waiter)

    cdef void signal(self) noexcept:
        if not self.will_resume:
            self.will_resume = True
            eventfd_write(self.inbox.fd, 1)

    cdef void yield_soon(self) noexcept:
        self.will_yield = True
        self.signal()

    cdef void yield_if_due(self) noexcept:
        if self.will_yield:
            self.will_yield = False
            yield_core()

    def drain(self):
        cdef uint64_t ignored
        cdef Py_ssize_t resumed = 0
        cdef list batch = []
        self.yield_if_due()
        # Clear the wakeup first: clearing it after the drain could lose an event posted in between.
        eventfd_read(self.inbox.fd, &ignored)
        self.will_resume = True
        try:
            self.collect()
            batch, self.ready = self.ready, batch
            while resumed < len(batch):
                resumed += 1
                (<Waiter>batch[resumed - 1]).resume()
            self.yield_if_due()
        finally:
            # A task can raise KeyboardInterrupt or SystemExit through here.
            self.will_resume = False
            if resumed < len(batch):
                self.ready[:0] = batch[resumed:]
            if self.ready or self.backlog != NULL:
                self.signal()
            elif self.is_closed and self.loop is not None:
                self.loop.remove_reader(self.inbox.fd)

    cdef void close(self) noexcept:
        """Has the loop resume the last waiters and drop its reader, which frees the rest."""
        if not self.is_closed:
            self.is_closed = True
            live.mailboxes -= 1
            self.signal()
