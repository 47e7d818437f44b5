# Copies between devices. The cdef functions block, so an event loop leaves them to another thread.

cdef object empty_at(int place, int datatype, tuple shape):
    return in_buffer(new_buffer(bytes_in(shape, numpy_dtype(datatype)), place), datatype, shape)


def empty(shape, dtype, device):
    cdef int datatype = datatype_of(dtype)
    if datatype == TYPE_BYTES:
        raise InvalidArgumentError("the pool holds numbers, not strings")
    try:
        shape = tuple([operator.index(length) for length in (shape if np.iterable(shape) else [shape])])
    except TypeError:
        raise InvalidArgumentError(f"expected a shape such as (3, 4), got {shorten(shape)}") from None
    return empty_at(devices.place_of(device), datatype, shape)


cdef char* address_of(value) except? NULL:
    return (<Tensor>value).data if type(value) is Tensor else <char*>cnp.PyArray_DATA(<cnp.ndarray?>value)


cdef int place_holding(value) except? -1:
    if type(value) is Tensor:
        return (<Tensor>value).gpu
    while isinstance(value, cnp.ndarray):
        value = value.base
    return (<Buffer>value).block.arena.place if type(value) is Buffer else CPU


cdef object copy_of(value, int place):
    """A copy of a private Tensor or of a numeric array."""
    cdef bint from_gpu = type(value) is Tensor
    cdef int datatype = (<Tensor>value).datatype if from_gpu else datatype_of(value.dtype)
    copy = empty_at(place, datatype, value.shape)
    if from_gpu:
        (<Tensor>value).wait()
    elif place < 0:
        copy[...] = value
        return copy
    else:
        value = np.asarray(value, order="C")
    cdef int gpu = (<Tensor>value).gpu if from_gpu else place
    copy_and_wait(gpu, address_of(copy), address_of(value), value.nbytes)
    return copy


cdef bint is_numeric_array(value) except -1:
    # Lists and scalars have no type until a model gives them one.
    is_array = any([hasattr(value, name) for name in ("__array__", "__array_interface__")])
    return is_array and np.asanyarray(value).dtype.kind not in _STRING_KINDS


@cython.final
@cython.internal
cdef class Move:
    """One value on its way to a place. It is made on the caller's thread, and may run on any."""

    cdef object value
    cdef object source  # A private Tensor, an array, or None if the value is to stay as it is.
    cdef int origin
    cdef int place
    cdef object copy    # Under way on `lane`, if it could be started early.
    cdef Lane lane

    def __cinit__(self, value, int place, str label, bint may_stay):
        self.value = value
        self.place = place
        self.origin = place_holding(value)
        if value is None or (type(value) is Tensor and self.origin == place):
            return
        source = borrow_foreign(value, label)
        if type(source) is not Tensor:
            if not is_numeric_array(source):
                if may_stay or place == CPU:
                    return
                raise InvalidArgumentError(
                    f"{label}: expected an array of numbers for {devices.name_of(place)}, got {shorten(value)}"
                )
            source = np.asanyarray(source)
            source = to_array(source, numpy_dtype(datatype_of(source.dtype)), label)
        self.source = source
        self.origin = place_holding(source)

    cdef bint blocks(self) except -1:
        return self.source is not None and (self.origin != self.place or self.origin >= 0)

    cdef int start(self) except -1:
        """Queues the copy now if nothing about that can block. It then runs while a thread wakes."""
        cdef bint from_gpu = self.origin >= 0
        if self.source is None or self.origin == self.place or CPU in (self.origin, self.place):
            return 0
        is_ready = (<Tensor>self.source).is_ready() if from_gpu else self.source.flags.c_contiguous
        if not is_ready or not place_is_open(self.place):
            return 0
        cdef Buffer buffer = Buffer.__new__(Buffer)
        cdef size_t size = self.source.nbytes
        with nogil:
            buffer.block = take_cached_block(arena_of(self.place), size)
        if buffer.block:
            self.copy = in_buffer(buffer, datatype_of(self.source.dtype), self.source.shape)
            self.lane = take_lane(self.origin if from_gpu else self.place)
            self.lane.copy(buffer.block.data, address_of(self.source), size)
        return 0

    def __del__(self):
        if self.lane is not None:  # It was cancelled before a thread took it.
            self.lane.finish()

    cdef object run(self):
        if self.lane is not None:
            lane, self.lane = self.lane, None
            lane.finish()
            return self.copy
        if self.source is None:
            return self.value
        if self.origin != self.place:
            return copy_of(self.source, self.place)
        if self.origin >= 0:
            (<Tensor>self.source).wait()
        return self.source


def _run_moves(dict moves):
    for name in moves:
        moves[name] = (<Move>moves[name]).run()


async def _run_moves_off_loop(dict moves):
    # The results go through `moves`, since a future would keep them for another turn of the loop.
    if any([(<Move>move).blocks() for move in moves.values()]):
        for name in moves:
            (<Move>moves[name]).start()
        # If the task is cancelled, the thread still holds the memory until the copies end.
        await asyncio.wrap_future(devices.waiting_room().submit(_run_moves, moves))
    else:
        _run_moves(moves)
    moved = moves.copy()
    moves.clear()
    return moved


cdef dict plan_moves(values, device):
    if not isinstance(device, Mapping):
        devices.place_of(device)
        device, may_stay = dict.fromkeys(values, device), True
    else:
        may_stay = False
    for name in device:
        if name not in values:
            raise InvalidArgumentError(f"device: there is no {shorten(name)}: {suggest(name, values)}")
    return {
        name: Move(values[name], devices.place_of(each), repr(name), may_stay)
        for name, each in device.items()
    }


async def to_device(value, device):
    """An array, a mapping of arrays or a Response, on "cpu", "pinned", "cuda" or "cuda:N".

    What is there already is not copied. For a mapping, `device` may name one for each key.
    """
    if not isinstance(value, Mapping):
        move = Move(value, devices.place_of(device), "the array", False)
        return (await _run_moves_off_loop({None: move}))[None]
    moved = dict(value) | await _run_moves_off_loop(plan_moves(value, device))
    if type(value) is not Response:
        return moved
    response = Response(moved, value.model, value.version, value.id, value.parameters, like=value)
    response.position = value.position
    return response


def to_device_blocking(value, device):
    """`to_device` for one array, on a thread with no event loop, such as a plain model's."""
    return Move(value, devices.place_of(device), "the array", False).run()


@cython.final
cdef class on_device:
    """Within `async with`, a Response's or a dict's values lie on the device.

    Afterwards each is back where it came from, with the changes made to it. If the block raises,
    the originals are put back instead.
    """

    cdef object mapping
    cdef object values
    cdef object device
    cdef dict originals
    cdef dict origins

    def __cinit__(self, mapping, device):
        self.mapping = mapping
        self.values = (<Response>mapping).arrays if type(mapping) is Response else mapping
        self.device = device
        if not isinstance(self.values, MutableMapping):
            raise InvalidArgumentError(f"expected a Response or a dict, got {type(mapping).__name__}")

    async def __aenter__(self):
        moves = plan_moves(self.values, self.device)
        self.originals = {name: (<Move>move).value for name, move in moves.items()}
        self.origins = {name: (<Move>move).origin for name, move in moves.items()}
        self.values.update(await _run_moves_off_loop(moves))
        return self.mapping

    async def __aexit__(self, kind, error, traceback):
        back = {name: value for name, value in self.originals.items() if name in self.values}
        self.originals = None
        try:
            if kind is None:
                back = await _run_moves_off_loop({
                    name: Move(self.values[name], self.origins[name], repr(name), True) for name in back
                })
        finally:
            self.values.update(back)
