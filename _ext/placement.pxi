# What a call needs once a device is involved. Other calls have no Placement, and another allocator.

cdef struct Target:
    const char* name  # NULL after the last.
    int place
    bint is_direct    # The backend may be given GPU memory, which the response cache can't read.

cdef Allocator* placing_allocator


cdef Target* target_of(Target* targets, const char* name) noexcept nogil:
    while targets.name and strcmp(targets.name, name):
        targets += 1
    return targets


cdef inline int first_place(Target* target, int preferred_memory) noexcept nogil:
    # A backend that asks for host memory may memcpy into whatever it gets.
    if target.place >= 0 and not (preferred_memory == MEMORY_GPU and target.is_direct):
        return PINNED
    return target.place


cdef Error* on_allocate_placed(
    Allocator* allocator, const char* name, size_t size, int memory, int64_t device, Target* targets,
    void** data, Block** block, int* actual_memory, int64_t* actual_device,
) noexcept nogil:
    cdef Target* target = target_of(targets, name)
    cdef int place = first_place(target, memory)
    block[0] = take_block(arena_of(place), size)
    if not block[0] and place != target.place:  # It only passes through, so any host memory will do.
        place = CPU
        block[0] = take_block(&host_arena, size)
    if not block[0]:
        return shortage_error(arena_of(place), name, size)
    # Until a record takes it: a backend that fails may leave its copies queued.
    block[0].is_exposed = place != CPU
    data[0] = block[0].data
    actual_memory[0] = memory_of(place)
    actual_device[0] = max(place, 0)
    return NULL


cdef Error* on_query_placed(
    Allocator* allocator, Target* targets, const char* name, size_t* size, int* memory, int64_t* device
) noexcept nogil:
    cdef int place = first_place(target_of(targets, name), memory[0]) if name else CPU
    memory[0] = memory_of(place)
    device[0] = max(place, 0)
    return NULL


cdef Error* on_attributes(
    Allocator* allocator, const char* name, void* attributes, Target* targets, Block* block
) noexcept nogil:
    return triton.BufferAttributesSetCudaIpcHandle(attributes, block.ipc) if block.ipc else NULL


cdef int create_placing_allocator() except -1:
    check(triton.ResponseAllocatorNew(
        &placing_allocator, <void*>on_allocate_placed, <void*>on_deallocate, NULL
    ))
    check(triton.ResponseAllocatorSetQueryFunction(placing_allocator, <void*>on_query_placed))
    return check(triton.ResponseAllocatorSetBufferAttributesFunction(placing_allocator, <void*>on_attributes))


cdef int append_tensor(Request* request, const char* name, Tensor tensor) except -1:
    cdef void* attributes
    check(triton.BufferAttributesNew(&attributes))
    try:
        check(triton.BufferAttributesSetMemoryType(attributes, MEMORY_GPU))
        check(triton.BufferAttributesSetMemoryTypeId(attributes, tensor.gpu))
        check(triton.BufferAttributesSetByteSize(attributes, tensor.nbytes))
        if tensor.block and tensor.block.ipc and tensor.data == tensor.block.data:
            check(triton.BufferAttributesSetCudaIpcHandle(attributes, tensor.block.ipc))
        return check(triton.InferenceRequestAppendInputDataWithBufferAttributes(
            request, name, tensor.data, attributes
        ))
    finally:
        triton.BufferAttributesDelete(attributes)


cdef dict output_places(Signature signature, chosen, default):
    """The place of each output that is to leave the host, by its encoded name."""
    cdef bint is_by_name = isinstance(chosen, Mapping)
    if is_by_name:
        for name in chosen:
            if name not in signature.outputs:
                raise signature.unknown_name("output", name, signature.outputs)
    elif chosen is not None:
        devices.place_of(chosen)
        default = chosen
    cdef dict places = {}
    cdef Port port
    for port in signature.output_ports:
        if is_by_name and port.name in chosen:
            device = chosen[port.name]
            if port.datatype == TYPE_BYTES and devices.place_of(device) != CPU:
                raise InvalidArgumentError(f"{port.label} holds strings, which can't go to {device!r}")
        elif default is None or port.datatype == TYPE_BYTES:
            continue
        else:
            device = default.get(port.name, "cpu") if isinstance(default, Mapping) else default
        if (place := devices.place_of(device)) != CPU:
            places[port.encoded_name] = place
    return places


cdef list payloads_on_gpus(list payloads):
    cdef list found = []
    cdef Payload payload
    for payload in payloads:
        if payload.parts is not None:
            found += payloads_on_gpus([part for _, part in payload.parts])
        elif type(payload.owner) is Tensor:
            found.append(payload)
    return found


cdef Placement placement_for(Call call):
    """None if the host is all that the call needs."""
    chosen = None if call.options is None else call.options.device
    default = None if call.is_internal else call.dispatcher.default_device
    if type(chosen) is str and chosen == "cpu":
        chosen = default = None
    if chosen is None and default is None and not gpu_count:
        return None
    cdef dict places = None if chosen is None and default is None else output_places(call.signature, chosen, default)
    cdef list on_gpus = payloads_on_gpus(call.payloads)
    if not (places or on_gpus or (gpu_count and call.options is not None and call.options.sequence_id is not None)):
        return None
    return Placement(places or {}, on_gpus, call.route)


# By sequence, the staging that its next request must follow.
cdef dict last_stagings = {}


@cython.final
@cython.internal
cdef class Placement:
    """Gets a call's inputs to its model, and its outputs to their devices.

    Whatever would block is a detour to another thread. Meanwhile the call's events are held back,
    so that it keeps its order, its inputs and its slot.
    """

    cdef dict places
    cdef list payloads       # Those on a GPU.
    cdef frozenset gpu_inputs
    cdef Target* targets     # Triton reads them until the call has landed.
    cdef bint is_staged
    cdef object sequence
    cdef object detour       # Its future, while one is under way.
    cdef bint is_away
    cdef Event returned
    cdef Event* held
    cdef Event* held_end
    cdef object failure      # Of the last detour.

    def __cinit__(self, dict places, list payloads, Route route):
        self.places = places
        self.payloads = payloads
        self.gpu_inputs = route.gpu_inputs
        self.targets = <Target*>calloc(len(places) + 1, sizeof(Target))
        if not self.targets:
            raise MemoryError
        cdef bytes name
        for index, (name, place) in enumerate(places.items()):
            self.targets[index] = Target(name, place, route.cache is None)
        self.targets[len(places)].place = CPU

    def __dealloc__(self):
        free(self.targets)

    cdef bint delays_submit(self, Call call) except -1:
        """Whether a detour has to come first. If so, the call is admitted again after it."""
        if self.is_staged:
            if self.failure is not None:
                raise self.take_failure()
            return False
        self.is_staged = True
        if call.options is not None and call.options.sequence_id is not None:
            self.sequence = call.model, call.options.sequence_id
        earlier = last_stagings.get(self.sequence)
        if earlier is None and self.is_ready():
            self.payloads = None
            return False
        self.hold(&call.flight.ticket.admitted)
        self.leave(call, functools.partial(self.stage, None if earlier is None else (<Placement>earlier).detour))
        if self.sequence is not None:
            last_stagings[self.sequence] = self
        return True

    cdef bint may_stay(self, Payload payload) except -1:
        # The core copies every chunk to a buffer that it frees at once, and waits for no GPU.
        return payload.port.name in self.gpu_inputs and not payload.is_chunk

    cdef bint is_ready(self) except -1:
        cdef Payload payload
        for place in self.places.values():
            if not place_is_open(place):
                return False
        for payload in self.payloads:
            if type(payload.owner) is Tensor and not (self.may_stay(payload) and (<Tensor>payload.owner).is_ready()):
                return False
        return True

    def stage(self, earlier, Call call):
        cdef Payload payload
        cdef Buffer buffer
        payloads, self.payloads = self.payloads, None
        if earlier is not None:
            earlier.result()
        for place in self.places.values():
            open_arena(place)
        for payload in payloads:
            if call.is_cancelled or type(payload.owner) is not Tensor:
                continue
            tensor = <Tensor>payload.owner
            tensor.wait()
            if not self.may_stay(payload):
                buffer = new_buffer(payload.size)
                copy_and_wait(tensor.gpu, buffer.block.data, payload.data, payload.size)
                payload.hold(buffer, payload.size)

    cdef bint holds_back(self, Call call, Event* event) except -1:
        """Whether the event has to wait for a detour."""
        if event == &self.returned:
            return self.come_back(call.mailbox)
        if self.is_away:
            return self.hold(event)
        if event.kind != RESPONDED or call.is_over or not self.next_misplaced(<Record*>event):
            return False
        if self.failure is not None:
            call.cancel_with(self.take_failure())
            return False
        self.hold(event)
        return self.leave(call, self.move_outputs)

    cdef RecordedOutput* next_misplaced(self, Record* record) noexcept:
        cdef RecordedOutput* output
        cdef uint32_t index
        for index in range(record.output_count):
            output = &record.outputs[index]
            if output.datatype != TYPE_BYTES and target_of(self.targets, output.name).place >= 0:
                if not output.block or output.block.arena.place < 0:
                    return output
        return NULL

    def move_outputs(self, Call call):
        cdef Event* event = self.held
        cdef RecordedOutput* output
        cdef Buffer buffer
        while event and not call.is_over:
            output = self.next_misplaced(<Record*>event) if event.kind == RESPONDED else NULL
            if not output:
                event = event.next
                continue
            gpu = target_of(self.targets, output.name).place
            buffer = new_buffer(output.size, gpu, f"output {text_of(output.name)!r}")
            copy_and_wait(gpu, buffer.block.data, output.data, output.size)
            output.data = buffer.block.data
            output.block, buffer.block = buffer.block, output.block
            buffer = None

    cdef bint hold(self, Event* event) noexcept:
        event.next = NULL
        if self.held:
            self.held_end.next = event
        else:
            self.held = event
        self.held_end = event
        return True

    cdef bint leave(self, Call call, work) except -1:
        self.is_away = True
        self.returned = Event(NULL, <PyObject*>call, ADMITTED)
        try:
            self.detour = devices.waiting_room().submit(self.run_detour, work, call)
        except RuntimeError as error:  # The interpreter is exiting, or has no thread to spare.
            self.failure = UnavailableError(f"no thread can wait for the GPU: {error}")
            post(call.mailbox.inbox, &self.returned, &self.returned)
        return True

    def run_detour(self, work, Call call):
        try:
            work(call)
        except Exception as error:
            kind = type(error) if isinstance(error, TritonError) else InternalError
            self.failure = kind(f"model {call.signature.name!r}: {error}")
        finally:
            post(call.mailbox.inbox, &self.returned, &self.returned)

    cdef bint come_back(self, Mailbox mailbox) except -1:
        self.is_away = False
        mailbox.put_back(self.held, self.held_end)
        self.held = NULL
        if last_stagings.get(self.sequence) is self:
            del last_stagings[self.sequence]
        return True

    cdef object take_failure(self):
        failure, self.failure = self.failure, None
        return failure
