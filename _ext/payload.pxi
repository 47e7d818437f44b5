cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int rank, const cnp.npy_intp* shape, void* strides, void* data, int flags, void*
    )
    bint PyArray_CheckExact(object)

cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(PyObject*)


@cython.final
@cython.no_gc
@cython.freelist(256)
@cython.internal
cdef class Payload:
    """A checked value, laid out as Triton reads it."""

    cdef Port port
    cdef object owner  # Keeps the bytes alive: the caller's array, a Buffer or a Tensor.
    cdef const char* data
    cdef size_t size
    cdef int datatype
    cdef int rank
    cdef int64_t shape[MAX_RANK]
    cdef list parts         # Pairs of a host policy or None, and a Payload, in place of `data`.
    cdef bint is_chunk      # It is one of those parts, and has only some of the rows.
    cdef void* destination  # Where a model's output is about to be copied.

    cdef int set_shape(self, const int64_t* shape, int rank, bint is_whole) except -1:
        cdef Port port = self.port
        cdef int axis
        if rank > MAX_RANK:
            raise InvalidArgumentError(f"{port.label}: got {rank} axes, and the limit is {MAX_RANK}")
        self.rank = rank
        for axis in range(rank):
            self.shape[axis] = shape[axis]
        if not port.is_checked or not is_whole:
            return 0
        # A scalar fills any tensor of one element, and a scalar port's last axis is optional.
        if rank == 0 or (port.is_scalar and rank == port.rank - 1):
            for axis in range(rank, port.rank):
                self.shape[axis] = 1
            self.rank = port.rank
        if not port.accepts(self.shape, self.rank):
            raise port.shape_error(shape_tuple(shape, rank))
        return port.check_row_count(self.shape[0])

    cdef int hold(self, Buffer buffer, size_t size) except -1:
        self.owner = buffer
        self.data = buffer.block.data
        self.size = size
        return 0

    cdef Block* own_block(self) noexcept:
        """The host block that it fills, if nothing else can reach that block."""
        cdef PyObject* holder = <PyObject*>self.owner
        while holder and reference_count(holder) == 1 and PyArray_CheckExact(<object>holder):
            holder = cnp.PyArray_BASE(<cnp.ndarray>holder)
        if not holder or reference_count(holder) != 1 or type(<object>holder) is not Buffer:
            return NULL
        cdef Block* block = (<Buffer>holder).block
        cdef bint fills = self.data == block.data and self.size > block.capacity // 2
        return block if fills and block.arena == &host_arena and read_atomically(&block.references) == 1 else NULL

    cdef int advance(self, int64_t rows) except -1:
        """Moves past the bytes that it covers, to cover the next `rows` rows of the same tensor."""
        cdef int64_t count = rows
        cdef int axis
        for axis in range(1, self.rank):
            count *= self.shape[axis]
        self.shape[0] = rows
        self.data += self.size
        self.size = 0
        if self.datatype != TYPE_BYTES:
            self.size = count * numpy_dtype(self.datatype).itemsize
            return 0
        for _ in range(count):
            self.size += LENGTH_PREFIX + <size_t>length_at(self.data + self.size)
        return 0


cdef Payload to_payload(Port port, value, bint snapshot, bint is_piece=False):
    """Borrows the value's memory where it can. With `snapshot`, only if nobody can write to it."""
    cdef Payload payload = Payload.__new__(Payload)
    cdef cnp.ndarray array
    cdef cnp.dtype dtype = port.dtype
    payload.port = port
    payload.datatype = port.datatype
    if PyArray_CheckExact(value) and <void*>cnp.PyArray_DESCR(<cnp.ndarray>value) == <void*>dtype:
        array = <cnp.ndarray>value
    elif is_few_plain_numbers(value, port.datatype):
        array = plain_array(value, dtype, port.label)
    elif isinstance(value, (Chunks, PerHostPolicy, Raw)):
        return from_form(payload, value, snapshot)
    else:
        value = borrow_foreign(value, port.label)
        if type(value) is Tensor:
            return tensor_payload(payload, <Tensor>value, snapshot, is_piece)
        if not port.is_checked and isinstance(value, cnp.ndarray):
            payload.datatype = datatype_of(value.dtype)
            dtype = numpy_dtype(payload.datatype)
        array = to_array(value, dtype, port.label)
    payload.set_shape(<int64_t*>cnp.PyArray_DIMS(array), cnp.PyArray_NDIM(array), not is_piece)

    cdef size_t size = cnp.PyArray_NBYTES(array)
    if payload.datatype == TYPE_BYTES:
        encode_strings(payload, array)
    elif cnp.PyArray_ISCARRAY_RO(array) and not (snapshot and may_change(array)):
        payload.owner = array
        payload.data = <char*>cnp.PyArray_DATA(array)
        payload.size = size
    elif cnp.PyArray_ISCARRAY_RO(array) and size <= 1 << 16:  # Setting up numpy's copy takes longer.
        payload.hold(new_buffer(size), size)
        memcpy(<void*>payload.data, cnp.PyArray_DATA(array), size)
    else:
        payload.hold(new_buffer(size), size)
        cnp.PyArray_CopyInto(
            view(payload.owner, payload.data, dtype, <int64_t*>cnp.PyArray_DIMS(array), array.ndim),
            array,
        )
    return payload


cdef bint may_change(array) except -1:
    # A read-only view can still be written through its base.
    while isinstance(array, cnp.ndarray):
        if cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array):
            return True
        array = array.base
    return array is not None and not isinstance(array, bytes)


cdef inline cnp.ndarray view(owner, const char* data, cnp.dtype dtype, const int64_t* shape, int rank):
    Py_INCREF(dtype)  # The array steals a reference.
    cdef cnp.ndarray array = <cnp.ndarray>PyArray_NewFromDescr(
        <type>cnp.ndarray, dtype, rank, <cnp.npy_intp*>shape, NULL, <void*>data, cnp.NPY_ARRAY_CARRAY, NULL
    )
    cnp.set_array_base(array, owner)
    return array


cdef cnp.ndarray to_numpy(
    Port port, str name, int datatype, const int64_t* shape, int64_t rank,
    Buffer buffer, const char* data, size_t size, bint as_text,
):
    """An array over a tensor that came from Triton, whose shape is not to be trusted."""
    cdef cnp.dtype dtype = numpy_dtype(datatype)
    cdef int64_t axis, expected, count = 1
    cdef bint fills = rank <= MAX_RANK
    for axis in range(rank):
        fills &= shape[axis] >= 0 and not product_overflows(count, shape[axis], &count)
    if datatype == TYPE_BYTES:
        fills = fills and strings_fill(data, size, count)
    else:
        fills &= not product_overflows(count, dtype.itemsize, &expected) and <size_t>expected == size
    if not fills:
        raise InternalError(
            f"{name if port is None else port.label} came with {size} bytes, which don't fill its "
            f"shape {shape_tuple(shape, rank)} of {'strings' if datatype == TYPE_BYTES else dtype}"
        )
    if port is not None and port.is_scalar and rank == port.rank and shape[rank - 1] == 1:
        rank -= 1
    if datatype != TYPE_BYTES:
        return view(buffer, data, dtype, shape, rank)
    try:
        return decode_strings(data, shape, rank, as_text)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{port.label}: expected UTF-8 text, but {error}") from None
