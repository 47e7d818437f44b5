cdef Payload from_form(Payload whole, form, bint snapshot):
    """Reads an input that is given as Raw, Chunks or PerHostPolicy."""
    cdef Port port = whole.port
    if not port.is_input:
        raise InvalidArgumentError(f"{port.label}: only inputs can be {type(form).__name__}")
    if isinstance(form, Raw):
        dims = (1,) * port.has_rows + shape_tuple(port.dims + port.has_rows, port.rank - port.has_rows)
        return to_payload(port, form.to_array(port.dtype, dims, port.label), snapshot)

    cdef bint is_chunked = isinstance(form, Chunks)
    if is_chunked and isinstance(form.pieces, (list, tuple)) and form.pieces:
        values = [(None, piece) for piece in form.pieces]
    elif not is_chunked and isinstance(form.copies, Mapping):
        copies = [(c_string(name, f"{port.label}, host policy"), copy) for name, copy in form.copies.items()]
        values = [(None, form.default), *copies]
    else:
        raise InvalidArgumentError(f"{port.label}: expected a list of chunks, or a mapping of copies")

    cdef Payload part
    cdef int64_t rows = 0
    whole.parts = []
    for policy, value in values:
        if isinstance(value, (Chunks, PerHostPolicy, Raw)):
            raise InvalidArgumentError(f"{port.label}: {type(value).__name__} can't be nested")
        part = to_payload(port, value, snapshot, is_chunked)
        part.is_chunk = is_chunked
        shape = shape_tuple(part.shape, part.rank)
        if not whole.parts:
            first = shape
        if not shape or shape[is_chunked:] != first[is_chunked:]:
            raise InvalidArgumentError(f"{port.label}: a part of shape {shape} doesn't go with {first}")
        if policy is None:
            rows += part.shape[0]
            whole.size += part.size
        whole.parts.append((policy, part))
    part.shape[0] = rows
    whole.set_shape(part.shape, part.rank, True)
    return whole


cdef int add_input(Request* request, Payload payload) except -1:
    cdef const char* name = PyBytes_AS_STRING(payload.port.encoded_name)
    cdef Payload part
    cdef int place
    check(triton.InferenceRequestAddInput(request, name, payload.datatype, payload.shape, payload.rank))
    if payload.parts is None:
        return append_data(request, name, payload)
    for policy, part in payload.parts:
        if policy is None:
            append_data(request, name, part)
        else:
            place = (<Tensor>part.owner).gpu if type(part.owner) is Tensor else CPU
            check(triton.InferenceRequestAppendInputDataWithHostPolicy(
                request, name, part.data, part.size, memory_of(place), max(place, 0), <bytes>policy
            ))
    return 0


cdef inline int append_data(Request* request, const char* name, Payload payload) except -1:
    if type(payload.owner) is Tensor:
        return append_tensor(request, name, <Tensor>payload.owner)
    return check(triton.InferenceRequestAppendInputData(request, name, payload.data, payload.size, MEMORY_CPU, 0))
