# The jobs that a model is serving in this context. Its calls skip admission, or they could deadlock.
current_jobs = contextvars.ContextVar("asynctriton.current_jobs", default=None)

# Every call that Triton may still touch, by its serial number.
cdef dict calls = {}
cdef int64_t last_serial = 0


@cython.final
cdef class Dispatcher:
    """Creates a server's calls, and holds each one for as long as Triton may touch it."""

    cdef Server* server       # Borrowed, from `open` until `close`.
    cdef int64_t stream_buffer
    cdef public object default_device  # For outputs. None for the host.
    cdef public dict routes
    cdef readonly Sequences sequences
    cdef object tracing
    cdef int64_t trace_every
    cdef int64_t untraced      # Calls since the last sampled one.
    cdef dict mailboxes       # By event loop, or by itself if it has none.
    cdef list spare_mailboxes # Those with none, while no thread has borrowed them.
    cdef Mailbox last_mailbox
    cdef str refusal          # Why new calls are refused, or None.
    cdef bint is_draining     # Calls that finish work in progress are still taken.
    cdef bint is_forked

    def __cinit__(self):
        self.routes = {}
        self.mailboxes = {}
        self.spare_mailboxes = []
        self.sequences = Sequences()
        self.refusal = "the server is not started: use `async with Server(...)` or `await start()`"

    def open(self, uintptr_t server, int64_t stream_buffer, tracing=None):
        self.tracing = tracing
        self.trace_every = 0 if tracing is None else tracing.every
        self.server = <Server*>server
        self.stream_buffer = stream_buffer
        self.refusal = None

    def refuse(self, str reason, bint draining=False, bint forked=False):
        self.refusal = reason
        self.is_draining = draining
        self.is_forked |= forked
        if not draining:
            self.routes = {}

    cpdef int check_open(self) except -1:
        if self.refusal is not None:
            raise UnavailableError(self.refusal)
        return 0

    cdef int check_open_or_draining(self) except -1:
        return 0 if self.is_draining else self.check_open()

    cpdef Call call(
        self, model, inputs, outputs=None, parameters=None, timeout=None, priority=None, version=None,
        request_id=None, device=None, sequence=None, trace=None,
    ):
        cdef Call call = Call.__new__(Call)
        cdef Options options
        call.dispatcher = self
        call.model = model
        call.inputs = inputs
        if (
            outputs is not None or parameters is not None or timeout is not None or priority is not None
            or version is not None or request_id is not None or device is not None
            or sequence is not None or trace is not None
        ):
            call.options = options = Options.__new__(Options)
            options.outputs = outputs
            options.parameters = parameters
            options.timeout = timeout
            options.priority = priority
            options.version = version
            options.id = request_id
            options.device = device
            options.sequence = sequence
            options.trace = trace
        return call

    cpdef Route route_to(self, model):
        if not isinstance(model, str):
            raise InvalidArgumentError(f"expected a model's name, got {shorten(model)}")
        route = self.routes.get(model)
        if route is None:
            self.check_open()
            raise NotFoundError(f"no model {shorten(model)} is loaded: {suggest(model, self.routes)}")
        return <Route>route

    cdef bint enroll(self, Call call) except -1:
        """Takes hold of a call, and says whether it skips admission."""
        global last_serial
        cdef Mailbox mailbox = call.mailbox
        if mailbox is None:
            mailbox = self.mailbox_for(get_running_loop())
        # A sequence that has begun must go on: those that wait behind it may hold every slot.
        cdef bint is_in_progress = call.is_internal or current_jobs.get() is not None or (
            call.options is not None
            and call.options.sequence_id is not None
            and not call.options.sequence_flags & SEQUENCE_START
        )
        if not (is_in_progress and self.is_draining):
            self.check_open()
        last_serial += 1
        call.serial = last_serial
        call.mailbox = mailbox
        calls[call.serial] = call
        return is_in_progress

    cdef object tracing_for(self, Options options):
        if options is not None and options.trace is not None:
            return options.trace
        self.untraced += 1
        if self.untraced != self.trace_every:
            return None
        self.untraced = 0
        return self.tracing

    cdef Mailbox mailbox_for(self, loop):
        if self.last_mailbox is not None and self.last_mailbox.loop is loop:
            return self.last_mailbox
        if loop not in self.mailboxes:
            self.check_open_or_draining()
            self.sweep()
            mailbox = Mailbox(loop)
            try:
                self.check_open_or_draining()  # Other threads have run, and may have closed it.
            except UnavailableError:
                mailbox.close()
                raise
            self.mailboxes[loop] = mailbox
        self.last_mailbox = self.mailboxes[loop]
        return self.last_mailbox

    def sweep(self):
        """Cancels the calls of loops that have closed, and drains their mailboxes for them."""
        cdef Mailbox mailbox
        for mailbox in self.spare_mailboxes.copy():
            mailbox.collect()
        for mailbox in list(self.mailboxes.values()):
            if mailbox.loop is None or not mailbox.loop.is_closed():
                continue
            mailbox.collect()
            for call in self.calls_of(mailbox):
                (<Call>call).cancel_with(RequestCancelledError("the request's event loop has closed"))
            mailbox.ready.clear()
            if not self.calls_of(mailbox):
                self.drop(mailbox)

    cdef list calls_of(self, Mailbox mailbox):
        return [call for call in list(calls.values()) if (<Call>call).mailbox is mailbox]

    cdef int drop(self, Mailbox mailbox) except -1:
        self.mailboxes.pop(mailbox if mailbox.loop is None else mailbox.loop, None)
        self.last_mailbox = None
        mailbox.close()
        return 0

    cdef list calls_to(self, model):
        """The calls to one model, or to all, with every event so far handled."""
        cdef Mailbox mailbox
        self.sweep()
        for mailbox in list(self.mailboxes.values()):
            mailbox.collect()
        return [
            call for call in list(calls.values())
            if (<Call>call).dispatcher is self and model in (None, (<Call>call).model)
        ]

    def is_idle(self, model=None):
        """Whether no caller is still owed a response."""
        return all([(<Call>call).is_over for call in self.calls_to(model)])

    def fail_calls(self, str reason, model=None):
        for call in self.calls_to(model):
            (<Call>call).cancel_with(UnavailableError(reason))

    def reclaim(self):
        """Deletes requests whose callbacks an ensemble lost. No model may still be able to run them."""
        cdef Call call
        for call in self.calls_to(None):
            if call.stage == FLYING and not call.flight.is_released:
                if not call.flight.saw_final:
                    on_response(NULL, RESPONSE_FINAL, &call.flight)
                on_release(NULL, RELEASE_ALL, &call.flight)

    def close(self):
        """Lets go of the loops, if Triton has let go of every call. Says whether it has."""
        if self.calls_to(None):
            return False
        for mailbox in list(self.mailboxes.values()):
            self.drop(mailbox)
        self.spare_mailboxes = []
        self.sequences = Sequences()
        self.server = NULL
        return True
