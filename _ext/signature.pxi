cdef enum:
    MAX_RANK = 32  # So that a Payload fits Python's fast allocator.

cdef list dtypes = [None] * TYPE_COUNT


cdef inline cnp.dtype numpy_dtype(int datatype):
    if not 0 < datatype < TYPE_COUNT:
        raise UnsupportedError(f"Triton's data type {datatype} is not one that asynctriton knows")
    if dtypes[datatype] is None:
        dtypes[datatype] = dtype_of(datatype)
    return <cnp.dtype>dtypes[datatype]


cdef tuple shape_tuple(const int64_t* shape, Py_ssize_t rank):
    return tuple([shape[axis] for axis in range(rank)])


@cython.final
@cython.internal
cdef class Port:
    """One input or output of a model, with its shape as Triton has it."""

    cdef str name
    cdef bytes encoded_name
    cdef str label               # "input 'x' of model 'm'", for messages.
    cdef int datatype
    cdef cnp.dtype dtype
    cdef int rank
    cdef int64_t dims[MAX_RANK]  # With the batch axis, and -1 where any length will do.
    cdef bint is_input
    cdef bint has_rows           # The first axis is the batch.
    cdef int64_t max_rows
    cdef bint is_scalar          # The last axis is there only because Triton needs one.
    cdef bint is_text            # A model gets str, not bytes.
    cdef bint is_optional
    cdef bint is_checked         # If not, a value brings its own type and shape.

    def __cinit__(self, str role, str model, str name, spec, int64_t max_rows, bint is_checked):
        cdef bint has_rows = max_rows > 0
        self.name = sys.intern(name)  # So that a lookup by a literal compares no text.
        self.encoded_name = name.encode()
        self.label = f"{role} {name!r} of model {model!r}"
        self.datatype = spec.datatype
        self.dtype = numpy_dtype(self.datatype)
        self.is_input = role == "input"
        self.has_rows = has_rows
        self.max_rows = max_rows
        self.is_scalar = not spec.shape and is_checked
        self.is_text = spec.dtype is str
        self.is_optional = spec.optional or not is_checked
        self.is_checked = is_checked
        dims = (-1,) * has_rows + (spec.shape or (1,))
        if len(dims) > MAX_RANK:
            raise UnsupportedError(f"{self.label} has {len(dims)} axes; the limit is {MAX_RANK}")
        self.rank = len(dims)
        for axis, length in enumerate(dims):
            self.dims[axis] = length

    cdef bint accepts(self, const int64_t* shape, int rank) noexcept:
        cdef int axis
        if rank != self.rank:
            return False
        for axis in range(rank):
            if self.dims[axis] != shape[axis] and self.dims[axis] != -1:
                return False
        return True

    cdef int check_row_count(self, int64_t rows) except -1:
        if self.is_input and self.has_rows and not 1 <= rows <= self.max_rows:
            raise InvalidArgumentError(
                f"{self.label}: expected 1 to {self.max_rows} rows (its max_batch_size), got {rows}"
                + ("; server.map splits larger requests" if rows else "")
            )
        return 0

    cdef object shape_error(self, tuple came):
        expected = shape_tuple(self.dims, self.rank - self.is_scalar)
        note = ", the first axis being the batch" if self.has_rows else ""
        return InvalidArgumentError(f"{self.label}: expected shape {expected}{note}, got {came}")


cdef Port find_port(tuple ports, const char* name, Py_ssize_t likely):
    cdef Py_ssize_t step, count = len(ports)
    cdef Port port
    for step in range(count):
        port = <Port>ports[(likely + step) % count]
        if strcmp(PyBytes_AS_STRING(port.encoded_name), name) == 0:
            return port
    return None


@cython.final
cdef class Signature:
    """What one version of a loaded model takes and gives."""

    cdef readonly str name
    cdef readonly int64_t version
    cdef readonly int64_t max_batch_size
    cdef readonly bint decoupled
    cdef readonly bint iterative
    cdef readonly dict inputs
    cdef readonly dict outputs
    cdef bytes encoded_name
    cdef tuple input_ports
    cdef tuple output_ports
    cdef dict labels  # Of each output's classes, as far as responses have shown them.

    def __cinit__(
        self, str name, int64_t version, dict inputs, dict outputs, *, int64_t max_batch_size,
        bint decoupled, bint iterative=False, unbatched=(), bint check_outputs=True,
    ):
        self.name = name
        self.encoded_name = name.encode()
        self.version = version
        self.max_batch_size = max_batch_size
        self.decoupled = decoupled
        self.iterative = iterative
        self.labels = {}
        self.inputs = inputs
        self.outputs = outputs
        self.input_ports = tuple([
            Port("input", name, key, spec, max_batch_size * (key not in unbatched), True)
            for key, spec in inputs.items()
        ])
        self.output_ports = tuple([
            Port("output", name, key, spec, max_batch_size * (key not in unbatched), check_outputs)
            for key, spec in outputs.items()
        ])

    def __repr__(self):
        return (
            f"<Signature of {self.name!r} version {self.version}: {self.inputs} -> {self.outputs}, "
            f"max_batch_size={self.max_batch_size}, decoupled={self.decoupled}>"
        )

    cdef object unknown_name(self, str role, name, dict known):
        return InvalidArgumentError(
            f"model {self.name!r} has no {role} {shorten(name)}: {suggest(name, known)}"
        )

    cdef list read(self, values, str role, tuple ports, dict specs, bint snapshot):
        """Checks a mapping of names to values against the inputs or the outputs."""
        if type(values) is not dict:
            if not isinstance(values, Mapping):
                raise InvalidArgumentError(
                    f"model {self.name!r}: expected a mapping with the {role}s {list(specs)}, "
                    f"got {type(values).__name__}"
                )
            values = dict(values)
        cdef list payloads = []
        cdef Port port, missing = None
        for port in ports:
            value = (<dict>values).get(port.name)
            if value is not None:
                payloads.append(to_payload(port, value, snapshot))
            elif not port.is_optional:
                missing = port
        if len(payloads) != len(<dict>values):
            for name in values:
                if name not in specs:
                    raise self.unknown_name(role, name, specs)
        if missing is not None:
            came = "None" if missing.name in values else f"only {list(values)}"
            raise InvalidArgumentError(f"{missing.label} is required, got {came}")
        return payloads

    cdef list read_inputs(self, values, bint snapshot):
        cdef list payloads = self.read(values, "input", self.input_ports, self.inputs, snapshot)
        if self.max_batch_size:
            self.check_rows(payloads)
        if self.iterative and not any([(<Payload>each).size for each in payloads]):
            # The core would crash, looking for the largest input.
            raise InvalidArgumentError(f"model {self.name!r} is iterative, so some input must not be empty")
        return payloads

    cdef list read_outputs(self, values):
        return self.read(values, "output", self.output_ports, self.outputs, False)

    cdef int check_rows(self, list payloads) except -1:
        cdef Payload payload, first = None
        for payload in payloads:
            if not payload.port.has_rows:
                continue
            if first is None:
                first = payload
            if payload.shape[0] != first.shape[0]:
                raise InvalidArgumentError(
                    f"{payload.port.label}: expected {first.shape[0]} rows, as in "
                    f"{first.port.name!r}, got {payload.shape[0]}"
                )
        if first is None:
            raise InvalidArgumentError(
                f"model {self.name!r} takes batches, so it needs one of its inputs {list(self.inputs)}"
            )
        return 0

    cdef list choose_outputs(self, names):
        """The encoded names of the outputs that a caller asked for."""
        if isinstance(names, str):
            names = [names]
        if not isinstance(names, (list, tuple, set, frozenset, type({}.keys()))) or not names:
            raise InvalidArgumentError(
                f"model {self.name!r}: expected outputs to list some of {list(self.outputs)}, "
                f"got {shorten(names)}"
            )
        for name in names:
            if not isinstance(name, str) or name not in self.outputs:
                raise self.unknown_name("output", name, self.outputs)
        return [name.encode() for name in dict.fromkeys(names)]
