# The part of triton_python_backend_utils that runs once for each tensor or response. The rest is Python.

from asynctriton.models.python_backend import dlpack as host_dlpack
from asynctriton.models.python_backend.errors import TritonError as ResponseError, TritonModelException, as_text


@cython.no_gc
@cython.freelist(64)
cdef class ModelTensor:
    """A model.py's Tensor. The array is not copied until its response is sent."""

    cdef readonly str _name
    cdef readonly object _array  # A numpy array, or a Tensor on a GPU.

    def __cinit__(self, name, numpy_array):
        if numpy_array is None:
            raise TritonModelException(f"tensor {name!r}: expected an array, got None")
        self._name = name if type(name) is str else as_text(name)
        if not PyArray_CheckExact(numpy_array):
            if type(numpy_array) is Tensor:
                self._array = numpy_array
                return
            numpy_array = np.asarray(numpy_array, object if type(numpy_array) is bytes else None)
        self._array = numpy_array
        # NVIDIA's backend sends any other object as its `str`, and models rely on that.
        if cnp.PyArray_TYPE(<cnp.ndarray>numpy_array) == cnp.NPY_OBJECT and set(map(type, numpy_array.flat)) - {bytes, str}:
            items = [item if isinstance(item, bytes) else str(item) for item in numpy_array.flat]
            self._array = np.array(items, object).reshape(numpy_array.shape)

    def name(self):
        return self._name

    def as_numpy(self):
        if type(self._array) is Tensor:
            raise TritonModelException(f"tensor {self._name!r} is in GPU memory: use to_dlpack()")
        return self._array

    def shape(self):
        return list(self._array.shape)

    def triton_dtype(self):
        return datatype_of(self._array.dtype)

    def is_cpu(self):
        return type(self._array) is not Tensor

    def to_dlpack(self):
        return host_dlpack.export(self._name, self._array) if self.is_cpu() else self._array.__dlpack__()

    def __dlpack__(self, stream=None):
        return self.to_dlpack() if self.is_cpu() else self._array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return host_dlpack.HOST if self.is_cpu() else self._array.__dlpack_device__()

    @classmethod
    def from_dlpack(cls, name, source):
        """Takes a capsule or an exporter. What is on a CUDA device stays there."""
        return cls(name, host_dlpack.adopt(name, source, to_device_blocking))

    def __repr__(self):
        return f"<Tensor {self._name!r}: {self._array.dtype}{self.shape()}>"


@cython.final
@cython.freelist(64)
cdef class InferenceResponse:
    cdef tuple tensors
    cdef object failure
    cdef dict _parameters

    def __cinit__(self, output_tensors=(), error=None, parameters=None):
        self.tensors = tuple(output_tensors or ())
        for tensor in self.tensors:
            if not isinstance(tensor, ModelTensor):
                raise TritonModelException(f"expected a pb_utils.Tensor, got {shorten(tensor)}")
        if error is not None and not isinstance(error, ResponseError):
            raise TritonModelException(f"expected a pb_utils.TritonError, got {shorten(error)}")
        self.failure = error
        if parameters:
            self._parameters = dict(parameters)

    def output_tensors(self):
        return list(self.tensors)

    def has_error(self):
        return self.failure is not None

    def error(self):
        return self.failure

    def parameters(self):
        return json.dumps(self._parameters or {})


@cython.final
cdef class Responder:
    """Turns a model's responses into answers to its jobs, as its config says."""

    cdef readonly bint decoupled
    cdef readonly bint is_iterative
    cdef set outputs

    def __cinit__(self, dict config not None):
        self.decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.is_iterative = config.get("sequence_batching", {}).get("iterative_sequence", False)
        self.outputs = {sys.intern(output["name"]) for output in config["output"]}

    def serve(self, execute, list requests not None):
        """Calls `execute` and answers its requests. If it is async, returns the coroutine instead."""
        responses = execute(requests.copy())
        if type(responses) is not list and inspect.iscoroutine(responses):
            return responses
        responses = self.one_each(responses, len(requests))
        self.answer_all(requests, responses)

    def conclude(self, list requests not None, responses):
        self.answer_all(requests, self.one_each(responses, len(requests)))

    cdef list one_each(self, responses, Py_ssize_t count):
        if responses is None:
            return [None] * count
        if not isinstance(responses, (list, tuple)) or len(responses) != count:
            expected = "None" if self.decoupled else f"a list of {count} responses"
            raise InternalError(f"expected execute to return {expected}, got {shorten(responses)}")
        return [response for response in responses]

    cdef int answer_all(self, list requests, list responses) except -1:
        """Empties the lists as it goes: an array that nobody keeps needs no copy."""
        for _ in range(len(requests)):
            request, response = requests.pop(0), responses.pop(0)
            job = request._job
            try:
                if response is None:
                    if request._is_rescheduled:
                        job.reschedule()
                    elif request._sender is None and not self.decoupled:
                        raise InternalError("execute returned None in place of a response")
                elif self.decoupled or request._is_rescheduled:
                    raise InternalError(
                        "execute returned a response, but a decoupled model uses its sender, and "
                        "a rescheduled request gets None"
                    )
                else:
                    outputs = self.outputs_of(job, response)
                    request = response = None
                    send_outputs(job, outputs, True)
            except TritonError as error:
                job.fail(error)
        return 0

    cdef object outputs_of(self, job, given):
        """Payloads for a Job, and arrays for a worker's job. None if the response failed the job."""
        if type(given) is not InferenceResponse:
            raise InternalError(f"expected a pb_utils.InferenceResponse, got {shorten(given)}")
        cdef InferenceResponse response = <InferenceResponse>given
        if response.failure is not None:
            return job.fail(error_for(response.failure.code(), response.failure.message()))
        if response._parameters is not None:
            job.response_parameters = response._parameters.copy()
        cdef dict arrays = {}
        for tensor in response.tensors:
            # As on NVIDIA's backend, a tensor that the config doesn't name is left out.
            if (<ModelTensor>tensor)._name in self.outputs:
                arrays[(<ModelTensor>tensor)._name] = (<ModelTensor>tensor)._array
        return model_outputs((<Job>job).signature, arrays) if type(job) is Job else arrays


cdef int send_outputs(job, outputs, bint final) except -1:
    if type(outputs) is list:
        (<Job>job).respond(outputs, final)
    elif outputs is not None:
        job.send(outputs, final)
    return 0


@cython.final
cdef class InferenceResponseSender:
    """Answers one request, from any thread. If it is dropped before FINAL, the request fails."""

    cdef object job
    cdef Responder responder
    cdef bint has_responded
    cdef bint is_closed

    def __cinit__(self, job, Responder responder not None):
        self.job = job
        self.responder = responder

    def is_cancelled(self):
        return not self.is_closed and self.job.cancelled

    def send(self, response=None, int flags=0):
        cdef bint decoupled = self.responder.decoupled
        if self.is_closed:
            raise TritonModelException("this request has already had its FINAL flag")
        if flags != RESPONSE_FINAL and (flags or response is None):
            raise TritonModelException("expected a response, the FINAL flag or both")
        if not decoupled and self.has_responded == (response is not None):
            raise TritonModelException("a model that is not decoupled sends exactly one response")
        self.is_closed = flags
        try:
            if response is not None:
                self.has_responded = True
                outputs = self.responder.outputs_of(self.job, response)
                send_outputs(self.job, outputs, self.is_closed or not decoupled)
            elif decoupled:
                self.job.finish()
        except TritonError as error:
            self.job.fail(error)
            raise TritonModelException(str(error)) from None
