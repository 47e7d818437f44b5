@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Response:
    """A mapping from output name to array. The arrays are yours to keep and to change."""

    cdef dict arrays
    cdef dict _parameters
    cdef Signature signature  # None in one that Python made.
    cdef readonly str model
    cdef readonly int64_t version
    cdef readonly str id
    cdef public object position

    def __init__(self, outputs, str model, int64_t version, str id="", parameters=None, Response like=None):
        self.arrays = dict(outputs)
        self.model = model
        self.version = version
        self.id = id
        self._parameters = dict(parameters or ())
        self.signature = None if like is None else like.signature

    def __reduce__(self):
        arguments = self.arrays, self.model, self.version, self.id, self._parameters
        return Response, arguments, (None, {"position": self.position})

    @property
    def parameters(self):
        if self._parameters is None:
            self._parameters = {}
        return self._parameters

    def __getitem__(self, name):
        array = self.arrays.get(name)
        if array is None:
            raise KeyError(
                f"the response of {self.model!r} has no output {shorten(name)}: "
                f"{suggest(name, self.arrays)}"
            )
        return array

    def __contains__(self, name):
        return name in self.arrays

    def __iter__(self):
        return iter(self.arrays)

    def __len__(self):
        return len(self.arrays)

    def get(self, name, default=None, /):
        return self.arrays.get(name, default)

    def keys(self):
        return self.arrays.keys()

    def values(self):
        return self.arrays.values()

    def items(self):
        return self.arrays.items()

    async def to(self, device):
        """This response with its outputs on a device, or on one for each by name."""
        return await to_device(self, device)

    cpdef list texts(self, name):
        """Every element of a BYTES output, decoded as UTF-8."""
        array = self[name]
        if array.dtype != object:
            raise TypeError(f"output {name!r} of model {self.model!r} holds {array.dtype}, not text")
        return [(<bytes?>item).decode() for item in array.flat]

    def text(self, name):
        """The one element of a BYTES output, decoded as UTF-8."""
        cdef list texts = self.texts(name)
        if len(texts) != 1:
            raise ValueError(
                f"output {name!r} of model {self.model!r} holds {len(texts)} strings: use texts()"
            )
        return texts[0]

    def top_k(self, name, k):
        """For each row of an output, its `k` highest scores, with their indices and the model's labels."""
        if type(self[name]) is Tensor:
            raise InvalidArgumentError("top_k reads the host: use `await response.to('cpu')` first")
        if self.signature is None:
            return top_k(self[name], k, (), self[name].ndim > 1)
        return top_k(self[name], k, self.signature.labels.get(name, ()), self.signature.max_batch_size > 0)

    def __repr__(self):
        outputs = ", ".join([f"{name}: {each.dtype}{list(each.shape)}" for name, each in self.items()])
        return f"<Response of {self.model!r} version {self.version}: {outputs}>"


Mapping.register(Response)


cdef Response to_response(Record* record, Signature signature, str request_id):
    cdef Response response = Response.__new__(Response)
    response.arrays = {}
    response.signature = signature
    response.model = signature.name
    response.version = record.version
    response.id = request_id

    cdef RecordedOutput* output
    cdef Port port
    cdef uint32_t index
    for index in range(record.output_count):
        output = &record.outputs[index]
        # A reload can put a model with other outputs behind a request that is already checked.
        port = find_port(signature.output_ports, output.name, index)
        name = text_of(output.name) if port is None else port.name
        if output.labels:
            labels = output.labels[:output.labels_size].rstrip(b"\0")
            signature.labels[name] = labels.decode(errors="replace").split("\0")
        if output.block and output.block.arena != &host_arena:
            response.arrays[name] = from_device(
                port, name, output.datatype, output.shape, output.rank, share_block(output.block), output.size
            )
            continue
        response.arrays[name] = to_numpy(
            port, name, output.datatype, output.shape, output.rank,
            share_block(output.block if output.block else record.block), output.data, output.size, False,
        )

    cdef RecordedParameter* parameter
    if record.parameter_count:
        response._parameters = {}
    for index in range(record.parameter_count):
        parameter = &record.parameters[index]
        response._parameters[text_of(parameter.name)] = parameter_from_triton(parameter.kind, parameter.value)
    return response
