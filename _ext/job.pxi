@cython.final
@cython.internal
cdef class Execution:
    """One batch, as Triton's statistics count it."""

    cdef Instance instance
    cdef uint64_t started
    cdef uint64_t rows  # Zero once reported.


@cython.final
cdef class Job:
    """A request inside our backend. Any thread may answer it; once it is finished, answers are dropped.

    A job that nobody finishes fails when its last reference goes, so no caller is left waiting.
    """

    cdef Request* request    # Ours until it is released.
    cdef Factory* factory    # Ours until FINAL is sent.
    cdef Execution execution
    cdef Signature signature
    cdef Call call           # The caller's side. None in a warm-up.
    cdef object watcher
    cdef dict _parameters
    cdef list wanted         # Names of the requested outputs, or None for all.
    cdef bint is_reading     # Its inputs are being copied with the GIL released.
    cdef bint is_rescheduled
    cdef readonly int64_t rows
    cdef readonly str id
    cdef readonly object sequence_id
    cdef readonly uint32_t flags
    cdef public dict response_parameters  # Sent with the next response.
    cdef public object state              # For the executor.
    cdef object __weakref__

    cdef int open(self, Request* request, Execution execution) except -1:
        self.request = request
        self.execution = execution
        self.signature = execution.instance.signature
        check(backend.ResponseFactoryNew(&self.factory, request))
        open_jobs[<uintptr_t><void*>self] = None
        cdef const char* id
        backend.RequestId(request, &id)
        self.id = text_of(id) if id[0] else ""
        backend.RequestFlags(request, &self.flags)
        self.read_parameters()
        self.read_sequence_id()
        self.read_wanted()
        self.rows = first_length(request, self.signature) if self.signature.max_batch_size else 1
        return 0

    cdef int read_sequence_id(self) except -1:
        cdef uint64_t number
        cdef const char* text
        if self.call is not None and self.call.options is not None and self.call.options.alias is not None:
            self.sequence_id = self.call.options.sequence_id
        elif succeeds(backend.RequestCorrelationId(self.request, &number)):
            self.sequence_id = number or None
        elif succeeds(backend.RequestCorrelationIdString(self.request, &text)):
            self.sequence_id = text_of(text)
        return 0

    cdef int read_parameters(self) except -1:
        cdef uint32_t index, count
        cdef const char* name
        cdef int kind
        cdef const void* value
        backend.RequestParameterCount(self.request, &count)
        for index in range(count):
            backend.RequestParameter(self.request, index, &name, &kind, &value)
            if strcmp(name, CALL_PARAMETER) == 0:
                self.call = calls.get(parameter_from_triton(kind, value))
            else:
                self.parameters[text_of(name)] = parameter_from_triton(kind, value)
        return 0

    cdef int read_wanted(self) except -1:
        cdef uint32_t index, count
        cdef const char* name
        backend.RequestOutputCount(self.request, &count)
        if 0 < count < len(self.signature.output_ports):
            self.wanted = []
            for index in range(count):
                backend.RequestOutputName(self.request, index, &name)
                self.wanted.append(text_of(name))
        return 0

    def __del__(self):
        if self.is_rescheduled:
            self.let_go()
        elif self.factory:
            self.fail(InternalError(f"model {self.signature.name!r} dropped the request unanswered"))

    @property
    def parameters(self):
        if self._parameters is None:
            self._parameters = {}
        return self._parameters

    @property
    def model(self):
        return self.execution.instance.model

    @property
    def requested_outputs(self):
        return list(self.wanted or self.signature.outputs)

    @property
    def only_ends_sequence(self):
        return self.call is not None and self.call.options is not None and self.call.options.only_ends_sequence

    @property
    def finished(self):
        return not self.is_open()

    @property
    def cancelled(self):
        """Whether nobody wants an answer any more."""
        return self.is_unwanted()

    def is_part_of(self, Call call):
        return self.call is call

    cdef bint is_open(self) noexcept:
        # Another job for the same rescheduled request may have ended it.
        return self.factory and not (self.signature.iterative and self.caller_has_final() and not self.is_step())

    cdef bint caller_has_final(self) noexcept:
        return self.call is not None and self.call.flight.saw_final

    cdef bint is_step(self) noexcept:
        return self.call is not None and self.call.signature.name != self.signature.name

    cdef bint is_flagged(self) noexcept:
        cdef cbool flagged = False
        backend.ResponseFactoryIsCancelled(self.factory, &flagged)
        return flagged

    cdef bint is_unwanted(self) noexcept:
        # Ensembles don't pass a cancel on to a step that is queued or running, so ask the caller too.
        return not self.is_open() or self.is_flagged() or (self.call is not None and self.call.is_cancelled)

    def watch(self, watcher):
        """Has `watcher()` called, from any thread, on a cancel and when a paused job may go on."""
        if not self.factory:
            return
        if self.watcher is None and self.call is not None:
            if self.call.watchers is None:
                self.call.watchers = []
            self.call.watchers.append(self)
        self.watcher = watcher

    cdef int notify(self) except -1:
        if self.watcher is not None:
            self.watcher()
        return 0

    cpdef bint must_pause(self) except -1:
        """Whether the reader is too far behind for another response. If so, wait for the watcher."""
        if self.call is None or self.call.is_cancelled:
            return False
        cdef Flight* flight = &self.call.flight
        cdef int64_t buffered = read_atomically(&flight.buffered)
        if not flight.pausable:
            add_atomically(&flight.pausable, 1)
        if not buffered or buffered + read_atomically(&flight.heaviest) <= flight.buffer_limit:
            return False
        # `infer` reads nothing before the end, and refuses a second response anyway.
        self.call.has_paused = self.call.is_stream
        return self.call.is_stream

    def inputs(self):
        return gather([self])

    def send(self, outputs, bint final=False):
        """Checks and sends one response. The arrays are copied before it returns."""
        self.respond(model_outputs(self.signature, outputs), final)

    def send_from(self, generator):
        """Sends a generator's items for one turn. Says whether there may be more to send."""
        cdef uint64_t turn_ends = now_ns() + TURN_NS
        for outputs in generator:
            self.respond(model_outputs(self.signature, outputs), False)
            if self.is_unwanted() or self.must_pause() or now_ns() > turn_ends:
                return True
        return False

    def finish(self):
        """Ends the request with no further outputs, or as cancelled if it was."""
        if self.is_unwanted():
            self.fail()
        elif self.response_parameters or not self.signature.decoupled:
            self.respond([], True)
        else:
            self.conclude(NULL, NULL, True)

    def fail(self, error=None):
        """Ends the request with the error that the model raised, or as cancelled."""
        cdef Reply* reply = NULL
        if not self.factory or (error is None and self.is_rescheduled):
            self.let_go()  # The job that it comes back as sends FINAL. A second crashes an ensemble.
            return
        if error is None:
            error = RequestCancelledError(f"the request to model {self.signature.name!r} was cancelled")
        cdef Error* failure = to_triton_error(error, f"model {self.signature.name!r}")
        cause = error if error.__traceback__ is not None else None
        if self.is_step():
            self.fail_ensemble(take_error(failure), cause)
            return
        if self.call is not None and not self.call.is_over:
            self.call.cause = cause
        if self.is_open():
            succeeds(backend.ResponseNewFromFactory(&reply, self.factory))
        self.conclude(reply, failure, False)
        triton.ErrorDelete(failure)

    cdef int fail_ensemble(self, failure, cause) except -1:
        """Tells the caller, and gives the ensemble only an end: an error would make it leak."""
        cdef Call call = self.call
        if call is not None and call.failed_step is None and not call.is_over:
            call.failed_step = type(failure)(f"in ensemble {call.signature.name!r}, {failure}")
            call.failed_step.__cause__ = cause
            if not self.signature.decoupled:  # Else its earlier items are still on their way.
                fault_flight(&call.flight, STEP_FAILED)
        return self.conclude(NULL, NULL, False)

    def report_activity(self, str name not None):
        """Marks this moment in the request's trace, if it has one."""
        cdef void* trace = NULL
        cdef bytes encoded = c_string(name, "an activity's name")
        if self.request and succeeds(backend.RequestTrace(self.request, &trace)) and trace:
            check(triton.InferenceTraceReportActivity(trace, now_ns(), encoded))

    def reschedule(self):
        """Hands the request back to an iterative sequence, which sends it again as a new job."""
        cdef Request* request = self.request
        if request:
            check(backend.RequestRelease(request, RELEASE_RESCHEDULE))
            self.request = NULL
            self.is_rescheduled = True

    cdef int respond(self, list payloads, bint final) except -1:
        cdef list pairs = None
        if self.response_parameters:
            pairs = read_parameters(self.response_parameters, self.signature.name)
            self.response_parameters.clear()
        # An ensemble that has failed never deletes a response, which then pins this model.
        if not self.is_open() or self.caller_has_final():
            return self.conclude(NULL, NULL, False) if final else 0
        cdef Reply* reply
        if this_pace:
            (<Pace>this_pace).responses += 1
        check(backend.ResponseNewFromFactory(&reply, self.factory))
        try:
            fill_reply(reply, payloads, self.wanted, pairs)
        except BaseException:
            backend.ResponseDelete(reply)
            raise
        if final or not self.is_open():  # A large copy releases the GIL.
            return self.conclude(reply, NULL, True)
        return succeeds(backend.ResponseSend(reply, 0, NULL))

    cdef int conclude(self, Reply* reply, Error* failure, bint success) except -1:
        """Sends FINAL, with the reply if there is one."""
        cdef bint owes_final = self.is_open()
        # Release first, so that the caller finds the statistics counted and its inputs free.
        if self.request:
            self.report_statistics(success)
            succeeds(backend.RequestRelease(self.request, RELEASE_ALL))
            self.request = NULL
        if reply and owes_final:
            succeeds(backend.ResponseSend(reply, RESPONSE_FINAL, failure))
        elif reply:
            backend.ResponseDelete(reply)
        elif owes_final:
            succeeds(backend.ResponseFactorySendFlags(self.factory, RESPONSE_FINAL))
        return self.let_go()

    cdef void report_statistics(self, bint success) noexcept:
        cdef ModelInstance* instance = self.execution.instance.handle
        cdef uint64_t started = self.execution.started, now = now_ns()
        if instance:
            succeeds(backend.ModelInstanceReportStatistics(
                instance, self.request, success, started, started, now, now
            ))
            if success and self.execution.rows:
                succeeds(backend.ModelInstanceReportBatchStatistics(
                    instance, self.execution.rows, started, started, now, now
                ))
                self.execution.rows = 0

    cdef int let_go(self) except -1:
        if not self.factory:
            return 0
        backend.ResponseFactoryDelete(self.factory)
        self.factory = NULL
        del open_jobs[<uintptr_t><void*>self]
        if self.watcher is not None and self.call is not None:
            self.call.watchers.remove(self)
        self.call = self.watcher = None
        return 0


# The addresses of the jobs that are not finished. It holds no reference, so that a dropped job is noticed.
cdef dict open_jobs = {}


def fail_jobs(models, str reason):
    """Ends the open jobs of these loaded models, which can't be freed until then."""
    cdef Job job
    for job in [<Job><void*><uintptr_t>address for address in open_jobs]:
        if job.execution.instance.model in models and not job.is_reading:
            watcher = job.watcher
            job.fail(None if job.is_rescheduled else UnavailableError(reason))
            if watcher is not None:
                watcher()


cdef Error* to_triton_error(error, str culprit) except NULL:
    if isinstance(error, TritonError):
        code, message = error.code, str(error)
        if culprit not in message:
            message = f"{culprit}: {message}"
    else:
        summary = "".join(traceback.format_exception_only(error)).strip()
        code, message = ERROR_INTERNAL, f"{culprit} raised {summary}"
    return triton.ErrorNew(code, message.replace("\0", "\\0").encode(errors="backslashreplace"))
