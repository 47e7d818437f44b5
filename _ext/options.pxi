@cython.final
@cython.freelist(64)
@cython.internal
cdef class Options:
    """The keywords of a request. Most requests have none, and skip all of this."""

    cdef object outputs
    cdef object parameters
    cdef object timeout
    cdef object priority
    cdef object version
    cdef object id
    cdef object device
    cdef object sequence
    cdef object trace
    cdef object sequence_id
    cdef object alias             # What Triton knows the sequence by, if not by its id.
    cdef bint opens_sequence      # The alias is new with this request.
    cdef uint32_t sequence_flags
    cdef bint only_ends_sequence  # Our backend frees the state, and doesn't call the model.

    # From `check`.
    cdef int64_t chosen_version
    cdef list chosen_outputs
    cdef list parameter_pairs
    cdef bytes encoded_id
    cdef object correlation_id

    cdef Signature check(self, Route route):
        cdef Signature signature = route.latest
        self.chosen_version = -1
        try:
            if self.version is not None:
                self.chosen_version = whole_number(self.version, 0, 2**63 - 1, "version")
            if self.priority is not None:
                self.priority = whole_number(self.priority, 0, 2**64 - 1, "priority")
                route.check_priority(self.priority)
            if self.timeout is not None:
                self.timeout = seconds(self.timeout)
            if self.id is None:
                self.id = ""
            else:
                self.encoded_id = c_string(self.id, "request_id")
                self.id = str(self.id)
            if self.trace is not None and not hasattr(self.trace, "deliver"):
                raise InvalidArgumentError(f"trace: expected Tracing(handler), got {shorten(self.trace)}")
            if self.sequence is not None:
                if not isinstance(self.sequence, SequenceStep):
                    raise InvalidArgumentError(f"sequence: expected a SequenceStep, got {shorten(self.sequence)}")
                self.join_sequence(self.sequence.id, self.sequence.start, self.sequence.end)
            if self.sequence_id is not None:
                self.correlation_id = correlation_id(self.sequence_id)
                if not isinstance(self.sequence_id, str):
                    self.sequence_id = self.correlation_id  # A plain int.
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"model {signature.name!r}, {error}") from None
        if self.version is not None:
            signature = route.version(self.chosen_version)
        if self.outputs is not None:
            self.chosen_outputs = signature.choose_outputs(self.outputs)
        if self.parameters is not None:
            self.parameter_pairs = read_parameters(self.parameters, signature.name)
        return signature

    cdef void join_sequence(self, sequence_id, bint start, bint end) noexcept:
        self.sequence_id = sequence_id
        self.sequence_flags = start * SEQUENCE_START | end * SEQUENCE_END

    cdef int apply(self, Request* request) except -1:
        cdef bytes name
        if self.encoded_id is not None:
            check(triton.InferenceRequestSetId(request, self.encoded_id))
        if self.priority is not None:
            check(triton.InferenceRequestSetPriorityUInt64(request, self.priority))
        if self.chosen_outputs is not None:
            for name in self.chosen_outputs:
                check(triton.InferenceRequestAddRequestedOutput(request, name))
        if self.parameter_pairs is not None:
            set_parameters(
                request,
                ParameterSetters(
                    triton.InferenceRequestSetStringParameter, triton.InferenceRequestSetIntParameter,
                    triton.InferenceRequestSetBoolParameter, triton.InferenceRequestSetDoubleParameter,
                ),
                self.parameter_pairs,
            )
        if type(self.correlation_id) is bytes:
            check(triton.InferenceRequestSetCorrelationIdString(request, <bytes>self.correlation_id))
        elif self.correlation_id is not None:
            check(triton.InferenceRequestSetCorrelationId(request, self.correlation_id))
        if self.sequence_flags:
            check(triton.InferenceRequestSetFlags(request, self.sequence_flags))
        return 0


cdef object seconds(timeout):
    if isinstance(timeout, bool) or not isinstance(timeout, (float, int, numbers.Real)) or timeout != timeout:
        raise InvalidArgumentError(f"timeout: expected seconds, got {shorten(timeout)}")
    return float(min(max(timeout, 0), 1e9))


cdef object correlation_id(sequence_id):
    if not isinstance(sequence_id, str):
        return whole_number(sequence_id, 1, 2**64 - 1, "sequence id")
    cdef bytes encoded = c_string(sequence_id, "sequence id")
    if not 1 <= len(encoded) <= 128:
        raise InvalidArgumentError(f"sequence id: expected 1 to 128 bytes, got {len(encoded)}")
    return encoded
