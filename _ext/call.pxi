cdef enum Stage:
    CREATED
    PREPARED
    WAITING  # For admission.
    FLYING
    LANDED   # Triton holds nothing of it.

cdef object get_running_loop = asyncio.get_running_loop


@cython.final
cdef class Call(Pending):
    """One request. Awaiting it gives its one response; a Stream reads them all."""

    cdef Dispatcher dispatcher
    cdef Options options         # None if the caller gave no keyword.
    cdef readonly object model
    cdef object inputs
    cdef Route route
    cdef Signature signature
    cdef list payloads           # Triton reads these in place, until the call has landed.
    cdef Placement placement     # None unless a device is involved.
    cdef Stage stage
    cdef object serial           # Its key in `calls`, by which our backend finds it.
    cdef Mailbox mailbox
    cdef Flight flight
    cdef object timer
    cdef Waiter waiter
    cdef bytes digest            # Its key in the route's cache.
    cdef TraceLog trace

    cdef public bint is_internal # A model made it, so it skips admission.
    cdef bint is_stream
    cdef Record* first           # Responses that nobody has read. Ours.
    cdef Record* last
    cdef bint is_over            # Nothing more will join them.
    cdef object failure          # Raised after them.
    cdef object cause            # What our backend saw the model raise.
    cdef object failed_step      # The error of a step of ours, which the ensemble never sees.
    cdef bint is_cancelled
    cdef list watchers           # Jobs that want to hear of a cancel, or of room to go on.
    cdef bint has_paused

    def __dealloc__(self):
        self.discard()

    def join_sequence(self, sequence_id, bint start, bint end, bint only_ends=False):
        """Makes the request a step of a sequence. The flags may change until it is started."""
        if self.options is None:
            self.options = Options.__new__(Options)
        self.options.join_sequence(sequence_id, start, end)
        self.options.only_ends_sequence = only_ends

    def closing_call(self):
        """A call with the same inputs, which does nothing but end this prepared call's sequence."""
        cdef Call call = self.dispatcher.call(self.model, None, version=self.options.version)
        call.join_sequence(self.options.sequence_id, start=False, end=True, only_ends=True)
        call.route = self.route
        call.signature = call.options.check(self.route)
        call.payloads = self.payloads
        call.options.device = "cpu"
        call.placement = placement_for(call)
        call.stage = PREPARED
        return call

    cpdef prepare(self, bint snapshot=False):
        """Checks the request. With `snapshot`, it copies the inputs that could still change."""
        self.route = self.dispatcher.route_to(self.model)
        self.signature = self.route.latest
        if self.options is not None:
            self.signature = self.options.check(self.route)
        if self.route.never_idles_out and (self.options is None or self.options.sequence_id is None):
            raise InvalidArgumentError(f"model {self.model!r} is stateful: call it through server.sequence()")
        self.payloads = self.signature.read_inputs(self.inputs, snapshot)
        self.placement = placement_for(self)
        self.inputs = None
        if self.route.cache is not None:
            self.digest = digest_of(self.signature, self.payloads, self.options)
            self.flight.is_cached = self.digest is not None
        self.stage = PREPARED

    cpdef start(self):
        """Submits the request from the running loop, or queues it for its turn."""
        if self.stage == CREATED:
            self.prepare()
        if self.stage != PREPARED:
            raise RuntimeError("this request has already been started")
        cdef Payload payload
        cdef Entry entry = ENTERED
        cdef bint skips_admission = self.dispatcher.enroll(self)
        init_flight(&self.flight, <PyObject*>self, self.mailbox.inbox)
        self.flight.buffer_limit = self.dispatcher.stream_buffer
        self.flight.is_decoupled = self.signature.decoupled
        self.flight.traits = self.route.traits
        self.flight.wants_labels = self.route.has_labels and len(self.signature.labels) < len(self.signature.outputs)
        self.stage = WAITING
        if (tracing := self.dispatcher.tracing_for(self.options)) is not None:
            self.trace = begin_trace(tracing, "" if self.options is None else self.options.id)
        if not skips_admission:
            for payload in self.payloads:
                self.flight.ticket.size += payload.size
            self.flight.gate = &self.route.admission.gate
            entry = enter_gate(self.flight.gate, &self.flight.ticket)
        if entry == ENTERED:
            self.submit()
        elif entry == REFUSED:
            self.land()
            self.end(UnavailableError(
                f"model {self.signature.name!r} is overloaded: {self.flight.gate.max_waiting} "
                "requests already wait for their turn (max_waiting)"
            ))
        has_timeout = self.options is not None and self.options.timeout is not None
        if has_timeout and not self.is_over and self.mailbox.loop is not None:
            self.timer = self.mailbox.loop.call_later(self.options.timeout, self._expire)

    cdef int submit(self) except -1:
        global entry_to_look_up
        cdef Request* request = NULL
        cdef void* trace = NULL
        try:
            if not self.is_cancelled:
                if self.placement is not None and self.placement.delays_submit(self):
                    return 0
                self.build(&request)
                if self.digest is not None:
                    entry_to_look_up = self.route.cache.find(self.digest)
                if self.trace is not None:
                    trace = self.trace.create_trace()
                if self.route.paces and summon_quick(self.route.paces):
                    self.mailbox.yield_soon()
                self.flight.request = request
                self.stage = FLYING
                # The GIL stays held: this returns in a microsecond or two.
                return check(triton.ServerInferAsync(self.dispatcher.server, request, trace))
        except TritonError as refusal:
            self.end(refusal.with_traceback(None))
        finally:
            entry_to_look_up = 0  # A reload may have turned the cache off.
        # No callback follows a refusal.
        self.flight.request = NULL
        if request:
            triton.InferenceRequestDelete(request)
        if trace and trace == unclaimed_trace:
            on_trace_release(trace, NULL)
        leave_gate(self.flight.gate, &self.flight.ticket)
        return self.land()

    cdef int build(self, Request** slot) except -1:
        cdef int64_t version = -1 if self.options is None else self.options.chosen_version
        check(triton.InferenceRequestNew(slot, self.dispatcher.server, self.signature.encoded_name, version))
        cdef Request* request = slot[0]
        cdef Payload payload
        for payload in self.payloads:
            add_input(request, payload)
        if self.options is not None:
            if self.options.sequence_id is not None and self.route.never_idles_out:
                self.options.correlation_id = self.options.alias = self.dispatcher.sequences.alias_for(self)
            self.options.apply(request)
        if self.route.reaches_our_backend:
            check(triton.InferenceRequestSetIntParameter(request, CALL_PARAMETER, self.serial))
        check(triton.InferenceRequestSetReleaseCallback(request, <void*>on_release, &self.flight))
        if self.placement is not None:
            return check(triton.InferenceRequestSetResponseCallback(
                request, placing_allocator, self.placement.targets, <void*>on_response, &self.flight
            ))
        return check(triton.InferenceRequestSetResponseCallback(
            request, allocator, &self.flight, <void*>on_response, &self.flight
        ))

    cdef int handle(self, Event* event) except -1:
        if self.placement is not None and self.placement.holds_back(self, event):
            return 0
        if event.kind == RESPONDED:
            return self.receive(<Record*>event)
        if event.kind == FINISHED:
            # A traced call ends when its trace is whole.
            return self.end(self.failed_step) if self.trace is None else 0
        if event.kind == RETIRED:
            self.land()
            return self.end(self.failed_step)
        if event.kind == ADMITTED:
            return self.submit()
        if self.flight.fault == STEP_FAILED:
            return self.cancel_with(self.failed_step)
        if self.flight.fault == OUT_OF_MEMORY:
            cap = "" if host_arena.limit == NO_LIMIT else f", and the cap is {host_arena.limit} (host_limit)"
            return self.cancel_with(UnavailableError(
                f"out of host memory for a response: {host_arena.stats.in_use} bytes are in use{cap}"
            ))
        return self.cancel_with(UnavailableError(
            f"model {self.signature.name!r} can't be paused, and it got more than "
            f"{self.flight.buffer_limit:,} bytes ahead of its reader (stream_buffer)"
        ))

    cdef int receive(self, Record* record) except -1:
        cdef Error* error = record.error
        if self.is_over:
            release_record(record)
        elif error:
            record.error = NULL
            release_record(record)
            failure = take_error(error)
            failure.__cause__ = self.cause
            self.cancel_with(self.failed_step or failure)
        elif self.first and not self.is_stream:
            release_record(record)
            self.abandon(self.use_stream("more than one response"))
        else:
            if record.cache_entry and not record.parameter_count:  # The cache drops parameters.
                self.route.cache.add(self.digest, record.cache_entry)
            record.event.next = NULL
            if self.first:
                self.last.event.next = &record.event
            else:
                self.first = record
            self.last = record
            if self.is_stream:
                self.wake()
        return 0

    cdef object use_stream(self, str came):
        return InvalidArgumentError(
            f"model {self.signature.name!r} gave {came}, and infer() returns exactly one: "
            "read it with server.stream()"
        )

    cdef int wake(self) except -1:
        waiter, self.waiter = self.waiter, None
        if waiter is not None and not waiter.is_done:
            self.mailbox.wake(waiter)
        return 0

    cdef int end(self, failure) except -1:
        if not self.is_over:
            self.is_over = True
            self.failure = failure
            self.cause = self.failed_step = None
            if self.trace is not None and failure is not None:
                self.trace.error = str(failure)
            if not self.is_stream:
                self.stop_timer()
            self.wake()
        return 0

    cdef int cancel_with(self, failure) except -1:
        """Cancels the request. The reader gets what is buffered, then the failure."""
        self.end(failure)
        if self.is_cancelled or self.dispatcher.is_forked:
            return 0
        self.is_cancelled = True
        if self.stage == FLYING:
            lock(&self.flight.mutex)
            cancel_flight(&self.flight)
            unlock(&self.flight.mutex)
        elif self.stage == WAITING and self.flight.gate and leave_queue(self.flight.gate, &self.flight.ticket):
            self.land()
        return self.tell_watchers()

    cdef int abandon(self, failure) except -1:
        """Cancels the request, and drops what is buffered."""
        self.discard()
        self.cancel_with(failure)
        self.failure = failure
        return self.stop_timer()

    cdef void discard(self) noexcept:
        cdef Record* record
        while self.first:
            record = self.first
            self.first = <Record*>record.event.next
            release_record(record)

    cdef int stop_timer(self) except -1:
        # Another thread must not touch the loop's timers, so there it is left to fire in vain.
        timer, self.timer = self.timer, None
        if timer is not None and asyncio._get_running_loop() is self.mailbox.loop:
            timer.cancel()
        return 0

    def _expire(self):
        if self.timer is not None:
            self.time_out()

    cdef int time_out(self) except -1:
        return self.abandon(TimeoutError(
            f"model {self.signature.name!r} did not finish in {self.options.timeout:g} s"
        ))

    cdef int tell_watchers(self) except -1:
        self.has_paused = False
        if self.watchers:
            for job in tuple(self.watchers):
                (<Job>job).notify()
        return 0

    cdef int land(self) except -1:
        self.stage = LANDED
        self.placement = None
        del calls[self.serial]
        if self.options is None or self.options.sequence_id is None:  # For `closing_call`.
            self.payloads = None
        elif self.options.alias is not None:
            self.dispatcher.sequences.note_landing(self)
        trace, self.trace = self.trace, None
        if trace is not None and trace.buffer.size:
            if self.failed_step is not None:
                trace.error = str(self.failed_step)
            self.mailbox.call_soon(trace.deliver, trace.context)
        return 0

    cdef Response take(self):
        cdef Record* record = self.first
        self.first = <Record*>record.event.next
        fetch_record(self.first)
        cdef int64_t buffered = add_atomically(&self.flight.buffered, -record.weight)
        try:
            if self.has_paused and buffered <= self.flight.buffer_limit // 2:
                self.tell_watchers()
            return to_response(record, self.signature, "" if self.options is None else self.options.id)
        finally:
            release_record(record)

    cdef Waiter wait(self):
        cdef Waiter waiter = Waiter.__new__(Waiter)
        waiter._loop = self.mailbox.loop
        waiter._asyncio_future_blocking = True
        self.waiter = waiter
        return waiter

    cpdef Response result(self):
        """The response of a call that is over, or its error. It can be taken once."""
        failure, self.failure = self.failure, None
        if failure is not None:
            self.discard()
            raise failure
        if not self.first:
            raise self.use_stream("no response")
        return self.take()

    def on_done(self, callback):
        """Has the loop call `callback(ignored)` once a started call is over, for use without a task."""
        self.wait().callback = callback
        if self.is_over:
            self.wake()

    def cancel(self, error=None):
        self.abandon(error or RequestCancelledError(f"the request to model {shorten(self.model)} was cancelled"))

    @property
    def version(self):
        return None if self.options is None else self.options.version

    @property
    def is_answered(self):
        return self.is_over or self.flight.saw_final

    @property
    def started(self):
        return self.stage > PREPARED

    @property
    def reached_triton(self):
        return self.flight.request != NULL or self.flight.saw_final

    cdef object advance(self):
        if self.stage <= PREPARED and not self.is_over:
            self.start()
        return self.result() if self.is_over else self.wait()

    cpdef close(self):
        self.waiter = None
        self.abandon(None)


end_awaits_cheaply(Call)
