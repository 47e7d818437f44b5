# The model's side of devices. These functions block until their copies are done.

cdef object gather_on_gpu(list jobs, Port port, str name, InputView* head, int64_t* shape, size_t size, int gpu):
    cdef Buffer buffer = new_buffer(size, gpu, port.label)
    cdef char* cursor = buffer.block.data
    cdef InputView input
    cdef const void* data
    cdef uint64_t part
    cdef int memory
    cdef int64_t device
    cdef uint32_t chunk
    cdef Lane lane = take_lane(gpu)
    lane.check(cuda.CtxSetCurrent(contexts[gpu]), "choosing the model's GPU")  # For its own libraries.
    try:
        for job in jobs:
            find_input((<Job>job).request, head.name, &input)
            for chunk in range(input.chunks):
                memory, device = MEMORY_GPU, gpu
                check(backend.InputBuffer(input.handle, chunk, &data, &part, &memory, &device))
                lane.copy(cursor, data, part)
                cursor += part
    finally:
        lane.finish()
    return from_device(port, name, head.datatype, shape, head.rank, buffer, size)


cdef int copy_from_gpu(Payload payload) except -1:
    cdef Tensor tensor = <Tensor>payload.owner
    tensor.wait()
    return copy_and_wait(tensor.gpu, payload.destination, payload.data, payload.size)


cdef object after_every_stream(value):
    """A library orders an array after its current stream, which a model may have left on returning."""
    if type(value) is Tensor and not (<Tensor>value).block and (<Tensor>value).pending is not None:
        (<Tensor>value).pending.mark_all()
    return value


def borrow_outputs(outputs, str model):
    """Notes the work queued on a model's GPU arrays, so that another thread can answer with them."""
    if not isinstance(outputs, Mapping):
        return outputs
    try:
        return {
            name: after_every_stream(borrow_foreign(value, f"output {name!r} of model {model!r}"))
            for name, value in outputs.items()
        }
    except InvalidArgumentError as error:
        raise InternalError(str(error)) from None
