cdef struct InputView:
    Input* handle
    const char* name
    int datatype
    const int64_t* shape
    uint32_t rank
    uint64_t size
    uint32_t chunks


cdef inline void describe(InputView* input) noexcept nogil:
    backend.InputProperties(
        input.handle, &input.name, &input.datatype, &input.shape, &input.rank, &input.size, &input.chunks
    )


cdef bint find_input(Request* request, const char* name, InputView* input) noexcept nogil:
    if not succeeds(backend.RequestInput(request, name, &input.handle)):
        return False
    describe(input)
    return True


cdef int64_t first_length(Request* request, Signature signature) noexcept:
    cdef InputView input
    cdef Port port
    for port in signature.input_ports:
        if port.has_rows and find_input(request, PyBytes_AS_STRING(port.encoded_name), &input) and input.rank:
            return input.shape[0]
    return 1


cdef object batching_key(Job job):
    """Equal for jobs that one call can serve: the same inputs, shapes of rows and parameters."""
    cdef InputView input
    cdef Port port
    cdef list key = []
    for port in job.signature.input_ports:
        if find_input(job.request, PyBytes_AS_STRING(port.encoded_name), &input):
            key.append((<const char*>input.shape)[sizeof(int64_t):input.rank * sizeof(int64_t)])
        else:
            key.append(None)
    if job._parameters:
        key.append(repr(sorted(job._parameters.items())))  # Unlike ==, it tells 1 from 1.0 and True.
    return tuple(key)


def split_into_groups(list jobs):
    if len(jobs) == 1:
        return [jobs]
    cdef dict groups = {}
    cdef Job job
    for job in jobs:
        if job.request:
            (<list>groups.setdefault(batching_key(job), [])).append(job)
    return list(groups.values())


cpdef dict gather(list jobs):
    """Copies the inputs of a group of jobs into one array each, which the model then owns."""
    cdef Job job, head = jobs[0]
    for job in jobs:
        if not job.request:
            raise RequestCancelledError("the request has already ended")
    cdef dict arrays = {}
    cdef uint32_t index, count
    cdef InputView input
    cdef Port port
    for job in jobs:
        job.is_reading = True
    try:
        for port in head.signature.input_ports:
            if find_input(head.request, PyBytes_AS_STRING(port.encoded_name), &input):
                arrays[port.name] = gather_input(jobs, port, port.name, &input)
        # The sequence batcher's control inputs have no port. Finding inputs by index is slow.
        backend.RequestInputCount(head.request, &count)
        for index in range(count if count > <uint32_t>len(arrays) else 0):
            backend.RequestInputByIndex(head.request, index, &input.handle)
            describe(&input)
            if (name := text_of(input.name)) not in arrays:
                arrays[name] = gather_input(jobs, None, name, &input)
    finally:
        for job in jobs:
            job.is_reading = False
    return arrays


cdef object gather_input(list jobs, Port port, str name, InputView* head):
    cdef int64_t shape[MAX_RANK]
    cdef InputView input
    cdef size_t size = head.size
    cdef Py_ssize_t index
    memcpy(shape, head.shape, min(head.rank, <uint32_t>MAX_RANK) * sizeof(int64_t))
    for index in range(1, len(jobs)):
        if not find_input((<Job?>jobs[index]).request, head.name, &input):
            raise InvalidArgumentError(f"only some requests of the group have the input {name!r}")
        shape[0] += input.shape[0]
        size += input.size

    cdef int place = (<Job>jobs[0]).execution.instance.input_place
    if place != CPU and port is not None and head.datatype != TYPE_BYTES:
        return gather_on_gpu(jobs, port, name, head, shape, size, place)
    cdef Buffer buffer = new_buffer(size)
    cdef char* cursor = copy_input(buffer.block.data, head)
    for index in range(1, len(jobs)):
        find_input((<Job>jobs[index]).request, head.name, &input)
        cursor = copy_input(cursor, &input)
    cdef bint is_text = port is not None and port.is_text
    cdef cnp.ndarray array = to_numpy(
        port, name, head.datatype, shape, head.rank, buffer, buffer.block.data, size, is_text
    )
    return array.item() if head.datatype == TYPE_BYTES and array.ndim == 0 else array


cdef char* copy_input(char* cursor, InputView* input) except NULL:
    cdef const void* data
    cdef uint64_t size
    cdef int memory
    cdef int64_t device
    cdef uint32_t chunk
    for chunk in range(input.chunks):
        memory, device = MEMORY_CPU, 0
        check(backend.InputBuffer(input.handle, chunk, &data, &size, &memory, &device))
        if memory == MEMORY_GPU:
            copy_and_wait(device, cursor, data, size)
        else:
            copy_bytes(cursor, data, size)
        cursor += size
    return cursor


cdef list model_outputs(Signature signature, outputs):
    cdef list payloads
    try:
        payloads = signature.read_outputs(outputs)
    except InvalidArgumentError as error:
        raise InternalError(str(error)) from None  # The fault is the model's, not the caller's.
    if gpu_count:
        for payload in payloads:
            after_every_stream((<Payload>payload).owner)
    return payloads


cdef int fill_reply(Reply* reply, list payloads, list wanted, list parameters) except -1:
    global offered_block
    cdef Payload payload
    cdef void* output
    cdef void* data
    cdef int memory
    cdef int64_t device
    cdef Error* failure
    for payload in payloads:
        payload.destination = NULL
        if wanted is not None and payload.port.name not in wanted:
            continue
        memory, device = MEMORY_CPU, 0
        if type(payload.owner) is Tensor:
            memory, device = MEMORY_GPU, (<Tensor>payload.owner).gpu
        check(backend.ResponseOutput(
            reply, &output, payload.port.encoded_name, payload.datatype, payload.shape, payload.rank
        ))
        offered_block = payload.own_block()
        failure = backend.OutputBuffer(output, &data, payload.size, &memory, &device)
        offered_block = NULL
        check(failure)
        if data != payload.data:
            payload.destination = data
    if parameters is not None:
        set_parameters(
            reply,
            ParameterSetters(
                backend.ResponseSetStringParameter, backend.ResponseSetIntParameter,
                backend.ResponseSetBoolParameter, backend.ResponseSetDoubleParameter,
            ),
            parameters,
        )
    # Last, because this may release the GIL, and the allocator needs the job to be open.
    for payload in payloads:
        if not payload.destination:
            continue
        if type(payload.owner) is Tensor:
            copy_from_gpu(payload)
        else:
            copy_bytes(payload.destination, payload.data, payload.size)
    return 0


def run_batch(function, list jobs):
    """Gathers, calls and scatters. It keeps no array, so that one which nobody keeps needs no copy."""
    cdef list payloads = model_outputs((<Job?>jobs[0]).signature, function(**gather(jobs)))
    scatter_payloads(jobs, payloads)


def scatter(list jobs, outputs):
    """Checks a group's outputs, then answers each job with its own rows."""
    scatter_payloads(jobs, model_outputs((<Job?>jobs[0]).signature, outputs))


cdef int scatter_payloads(list jobs, list payloads) except -1:
    cdef Job job = jobs[0]
    cdef Payload payload
    cdef int64_t rows = 0
    for job in jobs:
        rows += job.rows
    for payload in payloads:
        if payload.port.has_rows and (payload.rank == 0 or payload.shape[0] != rows):
            raise InternalError(
                f"{payload.port.label}: expected {rows} rows, as in the inputs, got {payload.shape[0]}"
            )
    if len(jobs) == 1:
        return job.respond(payloads, True)
    for payload in payloads:
        payload.size = 0
    for job in jobs:
        for payload in payloads:
            payload.advance(job.rows)
        try:
            job.respond(payloads, True)
        except TritonError as error:
            job.fail(error)
    return 0
