# DLPack 1.x, and the unversioned form before it.

cdef extern from "Python.h":
    object PyCapsule_New(void*, const char* name, void (*)(PyObject*) noexcept)
    bint PyCapsule_IsValid(PyObject*, const char* name)
    void* PyCapsule_GetPointer(PyObject*, const char* name)
    int PyCapsule_SetName(object, const char* name) except -1
    bint Py_IsFinalizing() nogil
    bint Py_IsInitialized() nogil

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3
    DL_CUDA_MANAGED = 13
    DL_READ_ONLY = 1
    DL_IS_COPIED = 2
    NO_STREAM = -1
    TYPE_BFLOAT16 = 14

cdef struct DLTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t rank
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # In elements. NULL for row-major.
    uint64_t byte_offset

cdef struct DLUnversioned:
    DLTensor tensor
    void* context
    void (*deleter)(DLUnversioned*) noexcept nogil

cdef struct DLVersioned:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(DLVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor

cdef struct Export:  # One allocation, of which a consumer sees one form.
    DLVersioned versioned
    DLUnversioned unversioned
    PyObject* owner
    int64_t lengths[1]  # The shape, then the strides.

# DLPack's (code, bits) for each of Triton's types.
cdef dict dlpack_types = {
    datatype_of(name): form
    for name, form in [("bool", (6, 8)), ("bfloat16", (4, 16))]
    + [(f"{kind}{bits}", (code, bits)) for code, kind in enumerate(["int", "uint"]) for bits in (8, 16, 32, 64)]
    + [(f"float{bits}", (2, bits)) for bits in (16, 32, 64)]
}
cdef dict triton_types = {form: datatype for datatype, form in dlpack_types.items()}


cdef void delete_export(Export* export) noexcept nogil:
    # A consumer may let go from any thread, and after the interpreter has gone.
    if Py_IsInitialized() and not Py_IsFinalizing():
        with gil:
            Py_XDECREF(export.owner)
    free(export)


cdef void delete_versioned(DLVersioned* managed) noexcept nogil:
    delete_export(<Export*>managed.context)


cdef void delete_unversioned(DLUnversioned* managed) noexcept nogil:
    delete_export(<Export*>managed.context)


cdef void drop_capsule(PyObject* capsule) noexcept:
    # A consumer renames the capsule, and then calls the deleter itself.
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<DLVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        delete_unversioned(<DLUnversioned*>PyCapsule_GetPointer(capsule, "dltensor"))


cdef object to_capsule(Tensor tensor, owner, char* data, int place, bint is_versioned, uint64_t flags):
    cdef int axis, rank = len(tensor.shape)
    cdef uint8_t code, bits
    code, bits = dlpack_types[tensor.datatype]
    cdef Export* export = <Export*>calloc(1, sizeof(Export) + 2 * rank * sizeof(int64_t))
    if not export:
        raise MemoryError
    cdef int64_t* shape = export.lengths
    cdef int64_t stride = 1
    for axis in reversed(range(rank)):
        shape[axis] = tensor.shape[axis]
        shape[rank + axis] = stride
        stride *= max(shape[axis], 1)
    if not tensor.nbytes:
        data = NULL
    cdef DLTensor described = DLTensor(
        data, DL_CUDA if place >= 0 else DL_CPU, max(place, 0),
        rank, code, bits, 1, shape, shape + rank, 0,
    )
    Py_INCREF(owner)
    export.owner = <PyObject*>owner
    export.versioned = DLVersioned(1, 0, export, delete_versioned, flags, described)
    export.unversioned = DLUnversioned(described, export, delete_unversioned)
    if is_versioned:
        return PyCapsule_New(&export.versioned, "dltensor_versioned", drop_capsule)
    return PyCapsule_New(&export.unversioned, "dltensor", drop_capsule)


cdef object export_tensor(Tensor tensor, stream, max_version, dl_device, copy):
    cdef bint is_versioned = max_version is not None and max_version[0] >= 1
    cdef int place = tensor.gpu if dl_device is None else place_from_dlpack(dl_device)
    if stream is not None and (place < 0 or not (stream == NO_STREAM or 0 < stream < 2**63)):
        raise BufferError(f"{shorten(stream)} is not a stream of {devices.name_of(place)}")
    cdef uint64_t flags = DL_READ_ONLY * tensor.is_readonly
    if copy or place != tensor.gpu:
        if copy is False:
            raise BufferError(f"the tensor is on {tensor.device}, so it would have to be copied")
        flags = DL_IS_COPIED
        moved = copy_of(tensor.borrow(), place)
        if place == CPU:
            return to_capsule(tensor, moved, <char*>cnp.PyArray_DATA(moved), place, is_versioned, flags)
        tensor = moved
    if tensor.is_readonly and not is_versioned:
        raise BufferError("only DLPack 1.0 can mark a tensor as read-only: pass max_version")
    tensor.expose(LEGACY_STREAM if stream is None else stream)
    return to_capsule(tensor, tensor, tensor.data, place, is_versioned, flags)


cdef int place_from_dlpack(dl_device) except? -1:
    kind, number = dl_device
    if kind != DL_CPU and (kind != DL_CUDA or not 0 <= number < gpu_count):
        raise BufferError(f"a tensor can't be copied to the DLPack device {shorten(dl_device)}")
    return CPU if kind == DL_CPU else number


@cython.final
@cython.internal
cdef class Import:
    """Another library's tensor, until it is dropped."""

    cdef DLVersioned* versioned
    cdef DLUnversioned* unversioned
    cdef DLTensor* tensor
    cdef int datatype
    cdef tuple shape
    cdef tuple strides  # In bytes, or None.
    cdef char* data
    cdef bint is_readonly

    def __cinit__(self, value, stream):
        if getattr(value, "requires_grad", False):
            value = value.detach()
        try:
            capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            capsule = value.__dlpack__(stream=stream)
        self.consume(capsule)
        cdef DLTensor* tensor = self.tensor
        if tensor.lanes != 1 or (tensor.code, tensor.bits) not in triton_types:
            raise TypeError(f"Triton has no type for DLPack's code {tensor.code} of {tensor.bits} bits")
        if not 0 <= tensor.rank <= MAX_RANK:
            raise ValueError(f"expected at most {MAX_RANK} axes, got {tensor.rank}")
        self.datatype = triton_types[tensor.code, tensor.bits]
        self.shape = shape_tuple(tensor.shape, tensor.rank)
        self.data = tensor.data + tensor.byte_offset
        if bytes_in(self.shape, numpy_dtype(self.datatype)) and not tensor.data:
            raise ValueError("it has elements, but no memory")
        if tensor.strides:
            size = tensor.bits // 8
            self.strides = tuple([stride * size for stride in shape_tuple(tensor.strides, tensor.rank)])

    cdef int consume(self, capsule) except -1:
        cdef PyObject* raw = <PyObject*>capsule
        if PyCapsule_IsValid(raw, "dltensor"):
            self.unversioned = <DLUnversioned*>PyCapsule_GetPointer(raw, "dltensor")
            self.tensor = &self.unversioned.tensor
            return PyCapsule_SetName(capsule, "used_dltensor")
        if not PyCapsule_IsValid(raw, "dltensor_versioned"):
            raise TypeError(f"its __dlpack__ gave {shorten(capsule)}, which is no unused DLPack capsule")
        self.versioned = <DLVersioned*>PyCapsule_GetPointer(raw, "dltensor_versioned")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        if self.versioned.major != 1:
            raise TypeError(f"expected DLPack 1, got version {self.versioned.major}")
        self.tensor = &self.versioned.tensor
        self.is_readonly = self.versioned.flags & DL_READ_ONLY
        return 0

    def __dealloc__(self):
        if self.versioned and self.versioned.deleter:
            self.versioned.deleter(self.versioned)
        if self.unversioned and self.unversioned.deleter:
            self.unversioned.deleter(self.unversioned)

    @property
    def __array_interface__(self):
        if self.tensor.device_type not in (DL_CPU, DL_CUDA_HOST):
            raise TypeError("its DLPack capsule is not on the device that it named")
        # numpy has no name for bfloat16, so the importer views these bytes as their type.
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.tensor.bits // 8}",
            "data": (<uintptr_t>self.data or 1, self.is_readonly),
        }
