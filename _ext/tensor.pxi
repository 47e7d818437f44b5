class TensorPicklingError(TypeError):
    """Worker processes catch it, and send the tensor through CUDA IPC."""


@cython.final
cdef class Tensor:
    """A contiguous array in GPU memory, which other libraries take without a copy.

    Its contents are complete by the time you get it.
    """

    cdef object owner   # Keeps the memory alive: a Buffer, or another library's array.
    cdef Block* block   # The owner's, if the memory is the pool's.
    cdef char* data
    cdef int gpu
    cdef int datatype
    cdef bint is_readonly
    cdef bint is_idle   # Another library's memory, which no stream is using.
    cdef Lane pending   # Its event follows the writes still under way. Users never see such a tensor.
    cdef readonly tuple shape
    cdef readonly cnp.dtype dtype
    cdef readonly size_t nbytes
    cdef object __weakref__

    def __init__(self, *arguments, **keywords):
        raise TypeError("a Tensor comes from a response, to_device() or server.pool.empty()")

    @property
    def device(self):
        return devices.name_of(self.gpu)

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    def __len__(self):
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, rows):
        """A view of consecutive rows, such as `tensor[2:5]`."""
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not self.shape:
            raise TypeError("a Tensor takes only a slice of rows: hand it to torch or CuPy for more")
        chosen = range(self.shape[0])[rows]
        row_size = bytes_in(self.shape[1:], self.dtype)
        return self.part(chosen.start * row_size, (len(chosen), *self.shape[1:]))

    def reshape(self, shape):
        """A view with another shape, in which one length may be -1."""
        return self.part(0, np.broadcast_to(0, self.size).reshape(shape).shape)

    cdef Tensor part(self, size_t offset, tuple shape):
        cdef Tensor tensor = tensor_at(self, self.data + offset, self.gpu, self.datatype, shape)
        tensor.block = self.block
        tensor.is_readonly = self.is_readonly
        return tensor

    @property
    def _address(self):
        """For our own backends, which wait for their streams before they drop it."""
        return <uintptr_t>self.data

    def __reduce__(self):
        raise TensorPicklingError(f"this tensor is on {self.device}: pickle `await tensor.numpy()`")

    def __repr__(self):
        return f"<Tensor {self.dtype}{list(self.shape)} on {self.device}>"

    async def to(self, device):
        """A copy on another device: a Tensor on a GPU, and a numpy array for "cpu" or "pinned"."""
        return await to_device(self, device)

    async def numpy(self):
        """A copy on the host."""
        return await to_device(self, "cpu")

    def __array__(self, dtype=None, copy=None):
        raise TypeError(f"this tensor is on {self.device}: use `await tensor.numpy()`")

    def __dlpack_device__(self):
        return DL_CUDA, self.gpu

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return export_tensor(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self):
        if self.datatype == TYPE_BFLOAT16:
            raise AttributeError("the CUDA array interface has no bfloat16: use DLPack")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (<uintptr_t>self.data if self.nbytes else 0, self.is_readonly),
            "strides": None,
            "stream": LEGACY_STREAM if self.expose(LEGACY_STREAM) else None,
        }

    cdef bint may_be_in_use(self) noexcept:
        return self.block.is_exposed if self.block else not self.is_idle

    cdef bint expose(self, int64_t stream) except -1:
        """Readies it for a consumer. Says whether its stream has to wait for an earlier consumer."""
        cdef bint must_wait = self.may_be_in_use() and stream != NO_STREAM
        cdef Lane lane
        if must_wait:
            lane = take_lane(self.gpu)
            lane.mark_all()
            lane.hold_back(<void*>stream)
            lane.give_back()
        if self.block:
            self.block.is_exposed = True
        self.is_idle = False
        return must_wait

    cdef Tensor borrow(self):
        """A private view, which follows whatever its consumers have queued so far."""
        if self.pending is not None:  # It is one already.
            return self
        cdef Tensor tensor = self.part(0, self.shape)
        if self.may_be_in_use():
            tensor.pending = take_lane(self.gpu)
            tensor.pending.mark_all()
        return tensor

    cdef bint is_ready(self) except -1:
        if self.pending is not None and self.pending.is_done():
            self.pending.give_back()
            self.pending = None
        return self.pending is None

    cdef int wait(self) except -1:
        lane, self.pending = self.pending, None
        return 0 if lane is None else lane.wait()

    cdef Tensor snapshot(self):
        """A copy of a private view, as of now, which the host doesn't wait for."""
        cdef Tensor copy = in_buffer(new_buffer(self.nbytes, self.gpu), self.datatype, self.shape)
        cdef Lane lane = self.pending
        if lane is None:
            lane = take_lane(self.gpu)
        else:
            lane.hold_back(lane.stream)
        # Either may be dropped while the copy runs.
        copy.block.is_exposed = True
        if self.block:
            self.block.is_exposed = True
        lane.copy(copy.data, self.data, self.nbytes)
        lane.mark(lane.stream)
        lane.hold_back_all()  # The producer may refill its array at once, on any stream.
        copy.owner = copy.owner, self.owner
        copy.pending, self.pending = lane, None
        return copy


cdef Tensor tensor_at(owner, const char* data, int gpu, int datatype, tuple shape):
    cdef Tensor tensor = Tensor.__new__(Tensor)
    tensor.owner = owner
    tensor.data = <char*>data
    tensor.gpu = gpu
    tensor.datatype = datatype
    tensor.dtype = numpy_dtype(datatype)
    tensor.shape = shape
    tensor.nbytes = bytes_in(shape, tensor.dtype)
    return tensor


def finished_tensor(owner, uintptr_t address, int gpu, int datatype, tuple shape not None):
    """A tensor over memory that one of our backends has finished writing."""
    cdef Tensor tensor = tensor_at(owner, <char*>address, gpu, datatype, shape)
    tensor.is_idle = True
    return tensor


cdef int64_t bytes_in(tuple shape, cnp.dtype dtype) except -1:
    cdef int64_t size = dtype.itemsize
    cdef bint fits = len(shape) <= MAX_RANK
    for length in shape:
        fits = fits and 0 <= length < 2**63 and not product_overflows(size, length or 1, &size)
    if not fits:
        raise InvalidArgumentError(f"no array can have the shape {shorten(shape)}")
    return 0 if 0 in shape else size


cdef object in_buffer(Buffer buffer, int datatype, tuple shape):
    """The value that users get for a whole block: a Tensor on a GPU, or else an array."""
    cdef Block* block = buffer.block
    cdef int64_t lengths[MAX_RANK]
    cdef Tensor tensor
    if block.arena.place >= 0:
        tensor = tensor_at(buffer, block.data, block.arena.place, datatype, shape)
        tensor.block = block
        return tensor
    # Any library may start an asynchronous copy of a pinned array, with no word to us.
    block.is_exposed = block.arena.place == PINNED
    for axis, length in enumerate(shape):
        lengths[axis] = length
    return view(buffer, block.data, numpy_dtype(datatype), lengths, len(shape))


cdef object from_device(
    Port port, str name, int datatype, const int64_t* shape, int64_t rank, Buffer buffer, size_t size
):
    """Like `to_numpy`, for a tensor from Triton that fills a pinned or GPU block."""
    if datatype == TYPE_BYTES and buffer.block.arena.place >= 0:
        raise InternalError(f"{name!r} holds strings, which can't be read from GPU memory")
    # Only the array's shape is read.
    array = to_numpy(port, name, datatype, shape, rank, buffer, buffer.block.data, size, False)
    return array if datatype == TYPE_BYTES else in_buffer(buffer, datatype, (<object>array).shape)
