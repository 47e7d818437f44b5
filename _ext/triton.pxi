# The functions on a request's path, as of C API 1.34 and backend API 1.19. They are looked up at
# run time, so that one build serves every newer core.

cdef extern from *:
    ctypedef bint cbool "_Bool"

ctypedef void Error
ctypedef void Message
ctypedef void Server
ctypedef void Allocator
ctypedef void Request
ctypedef void Reply  # Triton's response, as opposed to our Response.
ctypedef void Factory
ctypedef void Input
ctypedef void Model
ctypedef void ModelInstance

cdef enum:
    TYPE_INT32 = 8
    TYPE_INT64 = 9
    TYPE_FP32 = 11
    TYPE_FP64 = 12
    TYPE_BYTES = 13
    TYPE_COUNT = 15
    MEMORY_CPU = 0
    MEMORY_PINNED = 1
    MEMORY_GPU = 2
    PARAMETER_STRING = 0
    PARAMETER_INT = 1
    PARAMETER_BOOL = 2
    PARAMETER_DOUBLE = 3
    INSTANCE_CPU = 1
    INSTANCE_GPU = 2
    ERROR_INTERNAL = 1
    ERROR_NOT_FOUND = 2
    ERROR_UNAVAILABLE = 4
    SEQUENCE_START = 1
    SEQUENCE_END = 2
    RELEASE_ALL = 1
    RELEASE_RESCHEDULE = 2
    RESPONSE_FINAL = 1

cdef struct ServerApi:
    Error* (*ErrorNew)(int code, const char* message) noexcept nogil
    void (*ErrorDelete)(Error*) noexcept nogil
    int (*ErrorCode)(Error*) noexcept nogil
    const char* (*ErrorMessage)(Error*) noexcept nogil
    Error* (*MessageNewFromSerializedJson)(Message**, const char*, size_t) noexcept nogil
    Error* (*MessageSerializeToJson)(Message*, const char**, size_t*) noexcept nogil
    Error* (*MessageDelete)(Message*) noexcept nogil
    Error* (*ResponseAllocatorNew)(Allocator**, void* allocate, void* release, void* start) noexcept nogil
    Error* (*ResponseAllocatorSetQueryFunction)(Allocator*, void* query) noexcept nogil
    Error* (*ResponseAllocatorSetBufferAttributesFunction)(Allocator*, void* callback) noexcept nogil
    Error* (*BufferAttributesNew)(void**) noexcept nogil
    Error* (*BufferAttributesDelete)(void*) noexcept nogil
    Error* (*BufferAttributesSetMemoryType)(void*, int memory) noexcept nogil
    Error* (*BufferAttributesSetMemoryTypeId)(void*, int64_t device) noexcept nogil
    Error* (*BufferAttributesSetByteSize)(void*, size_t) noexcept nogil
    Error* (*BufferAttributesSetCudaIpcHandle)(void*, void* handle) noexcept nogil
    Error* (*InferenceRequestAppendInputDataWithBufferAttributes)(
        Request*, const char*, const void*, void* attributes
    ) noexcept nogil
    Error* (*InferenceRequestNew)(Request**, Server*, const char* model, int64_t version) noexcept nogil
    Error* (*InferenceRequestDelete)(Request*) noexcept nogil
    Error* (*InferenceRequestCancel)(Request*) noexcept nogil
    Error* (*InferenceRequestSetId)(Request*, const char*) noexcept nogil
    Error* (*InferenceRequestSetFlags)(Request*, uint32_t) noexcept nogil
    Error* (*InferenceRequestSetCorrelationId)(Request*, uint64_t) noexcept nogil
    Error* (*InferenceRequestSetCorrelationIdString)(Request*, const char*) noexcept nogil
    Error* (*InferenceRequestSetPriorityUInt64)(Request*, uint64_t) noexcept nogil
    Error* (*InferenceRequestAddInput)(
        Request*, const char*, int datatype, const int64_t* shape, uint64_t rank
    ) noexcept nogil
    Error* (*InferenceRequestAppendInputData)(
        Request*, const char*, const void*, size_t, int memory, int64_t device
    ) noexcept nogil
    Error* (*InferenceRequestAddRequestedOutput)(Request*, const char*) noexcept nogil
    Error* (*InferenceRequestSetReleaseCallback)(Request*, void* callback, void* user) noexcept nogil
    Error* (*InferenceRequestSetResponseCallback)(
        Request*, Allocator*, void*, void* callback, void*
    ) noexcept nogil
    Error* (*InferenceRequestSetStringParameter)(void*, const char*, const char*) noexcept nogil
    Error* (*InferenceRequestSetIntParameter)(void*, const char*, int64_t) noexcept nogil
    Error* (*InferenceRequestSetBoolParameter)(void*, const char*, cbool) noexcept nogil
    Error* (*InferenceRequestSetDoubleParameter)(void*, const char*, double) noexcept nogil
    Error* (*InferenceResponseDelete)(Reply*) noexcept nogil
    Error* (*InferenceResponseError)(Reply*) noexcept nogil
    Error* (*InferenceResponseModel)(Reply*, const char**, int64_t* version) noexcept nogil
    Error* (*InferenceResponseParameterCount)(Reply*, uint32_t*) noexcept nogil
    Error* (*InferenceResponseParameter)(
        Reply*, uint32_t, const char**, int* kind, const void**
    ) noexcept nogil
    Error* (*InferenceResponseOutputCount)(Reply*, uint32_t*) noexcept nogil
    Error* (*InferenceResponseOutput)(
        Reply*, uint32_t, const char**, int* datatype, const int64_t** shape, uint64_t* rank, const void**,
        size_t*, int* memory, int64_t* device, void** user
    ) noexcept nogil
    Error* (*InferenceRequestAppendInputDataWithHostPolicy)(
        Request*, const char*, const void*, size_t, int memory, int64_t device, const char* policy
    ) noexcept nogil
    Error* (*InferenceResponseOutputClassificationLabel)(Reply*, uint32_t, size_t, const char**) noexcept nogil
    Error* (*InferenceTraceTensorNew)(
        void**, int level, uint64_t parent, void* on_activity, void* on_tensor, void* on_release, void* user
    ) noexcept nogil
    Error* (*InferenceTraceDelete)(void*) noexcept nogil
    Error* (*InferenceTraceId)(void*, uint64_t*) noexcept nogil
    Error* (*InferenceTraceParentId)(void*, uint64_t*) noexcept nogil
    Error* (*InferenceTraceModelName)(void*, const char**) noexcept nogil
    Error* (*InferenceTraceModelVersion)(void*, int64_t*) noexcept nogil
    Error* (*InferenceTraceContext)(void*, const char**) noexcept nogil
    Error* (*InferenceTraceReportActivity)(void*, uint64_t time, const char* name) noexcept nogil
    Error* (*ServerInferAsync)(Server*, Request*, void* trace) noexcept nogil

cdef struct BackendApi:
    Error* (*BackendAttributeAddPreferredInstanceGroup)(
        void*, int kind, uint64_t count, const uint64_t*, uint64_t
    ) noexcept nogil
    Error* (*ModelName)(Model*, const char**) noexcept nogil
    Error* (*ModelVersion)(Model*, uint64_t*) noexcept nogil
    Error* (*ModelRepository)(Model*, int* kind, const char**) noexcept nogil
    Error* (*ModelConfig)(Model*, uint32_t format, Message**) noexcept nogil
    Error* (*ModelSetConfig)(Model*, uint32_t format, Message*) noexcept nogil
    Error* (*ModelState)(Model*, void**) noexcept nogil
    Error* (*ModelSetState)(Model*, void*) noexcept nogil
    Error* (*ModelInstanceName)(ModelInstance*, const char**) noexcept nogil
    Error* (*ModelInstanceKind)(ModelInstance*, int*) noexcept nogil
    Error* (*ModelInstanceDeviceId)(ModelInstance*, int32_t*) noexcept nogil
    Error* (*ModelInstanceModel)(ModelInstance*, Model**) noexcept nogil
    Error* (*ModelInstanceState)(ModelInstance*, void**) noexcept nogil
    Error* (*ModelInstanceSetState)(ModelInstance*, void*) noexcept nogil
    Error* (*ModelInstanceReportStatistics)(
        ModelInstance*, Request*, cbool success, uint64_t, uint64_t, uint64_t, uint64_t
    ) noexcept nogil
    Error* (*ModelInstanceReportBatchStatistics)(
        ModelInstance*, uint64_t rows, uint64_t, uint64_t, uint64_t, uint64_t
    ) noexcept nogil
    Error* (*RequestId)(Request*, const char**) noexcept nogil
    Error* (*RequestFlags)(Request*, uint32_t*) noexcept nogil
    Error* (*RequestCorrelationId)(Request*, uint64_t*) noexcept nogil
    Error* (*RequestCorrelationIdString)(Request*, const char**) noexcept nogil
    Error* (*RequestParameterCount)(Request*, uint32_t*) noexcept nogil
    Error* (*RequestParameter)(Request*, uint32_t, const char**, int* kind, const void**) noexcept nogil
    Error* (*RequestInputCount)(Request*, uint32_t*) noexcept nogil
    Error* (*RequestInput)(Request*, const char*, Input**) noexcept nogil
    Error* (*RequestInputByIndex)(Request*, uint32_t, Input**) noexcept nogil
    Error* (*RequestOutputCount)(Request*, uint32_t*) noexcept nogil
    Error* (*RequestOutputName)(Request*, uint32_t, const char**) noexcept nogil
    Error* (*RequestTrace)(Request*, void**) noexcept nogil
    Error* (*RequestRelease)(Request*, uint32_t flags) noexcept nogil
    Error* (*InputProperties)(
        Input*, const char**, int* datatype, const int64_t** shape, uint32_t* rank, uint64_t* size,
        uint32_t* chunks
    ) noexcept nogil
    Error* (*InputBuffer)(
        Input*, uint32_t, const void**, uint64_t*, int* memory, int64_t* device
    ) noexcept nogil
    Error* (*ResponseFactoryNew)(Factory**, Request*) noexcept nogil
    Error* (*ResponseFactoryDelete)(Factory*) noexcept nogil
    Error* (*ResponseFactoryIsCancelled)(Factory*, cbool*) noexcept nogil
    Error* (*ResponseFactorySendFlags)(Factory*, uint32_t) noexcept nogil
    Error* (*ResponseNewFromFactory)(Reply**, Factory*) noexcept nogil
    Error* (*ResponseDelete)(Reply*) noexcept nogil
    Error* (*ResponseOutput)(
        Reply*, void** output, const char*, int datatype, const int64_t* shape, uint32_t rank
    ) noexcept nogil
    Error* (*ResponseSetStringParameter)(void*, const char*, const char*) noexcept nogil
    Error* (*ResponseSetIntParameter)(void*, const char*, int64_t) noexcept nogil
    Error* (*ResponseSetBoolParameter)(void*, const char*, cbool) noexcept nogil
    Error* (*ResponseSetDoubleParameter)(void*, const char*, double) noexcept nogil
    Error* (*ResponseSend)(Reply*, uint32_t flags, Error*) noexcept nogil
    Error* (*OutputBuffer)(void* output, void**, uint64_t, int* memory, int64_t* device) noexcept nogil

cdef ServerApi triton
cdef BackendApi backend
cdef void* core_library


cdef int look_up(void* slot, const char* name, void* library=NULL) except -1:
    cdef void* function = dlsym(library if library else core_library, name)
    if not function:
        raise UnsupportedError(f"Triton's library has no {name.decode()}")
    memcpy(slot, &function, sizeof(function))
    return 0


def bind(uintptr_t library):
    """Fills the tables from an open core library, once for the life of the process."""
    global core_library
    core_library = <void*>library
    look_up(&triton.ErrorNew, "TRITONSERVER_ErrorNew")
    look_up(&triton.ErrorDelete, "TRITONSERVER_ErrorDelete")
    look_up(&triton.ErrorCode, "TRITONSERVER_ErrorCode")
    look_up(&triton.ErrorMessage, "TRITONSERVER_ErrorMessage")
    look_up(&triton.MessageNewFromSerializedJson, "TRITONSERVER_MessageNewFromSerializedJson")
    look_up(&triton.MessageSerializeToJson, "TRITONSERVER_MessageSerializeToJson")
    look_up(&triton.MessageDelete, "TRITONSERVER_MessageDelete")
    look_up(&triton.ResponseAllocatorNew, "TRITONSERVER_ResponseAllocatorNew")
    look_up(&triton.ResponseAllocatorSetQueryFunction, "TRITONSERVER_ResponseAllocatorSetQueryFunction")
    look_up(&triton.ResponseAllocatorSetBufferAttributesFunction, "TRITONSERVER_ResponseAllocatorSetBufferAttributesFunction")
    look_up(&triton.BufferAttributesNew, "TRITONSERVER_BufferAttributesNew")
    look_up(&triton.BufferAttributesDelete, "TRITONSERVER_BufferAttributesDelete")
    look_up(&triton.BufferAttributesSetMemoryType, "TRITONSERVER_BufferAttributesSetMemoryType")
    look_up(&triton.BufferAttributesSetMemoryTypeId, "TRITONSERVER_BufferAttributesSetMemoryTypeId")
    look_up(&triton.BufferAttributesSetByteSize, "TRITONSERVER_BufferAttributesSetByteSize")
    look_up(&triton.BufferAttributesSetCudaIpcHandle, "TRITONSERVER_BufferAttributesSetCudaIpcHandle")
    look_up(&triton.InferenceRequestAppendInputDataWithBufferAttributes, "TRITONSERVER_InferenceRequestAppendInputDataWithBufferAttributes")
    look_up(&triton.InferenceRequestNew, "TRITONSERVER_InferenceRequestNew")
    look_up(&triton.InferenceRequestDelete, "TRITONSERVER_InferenceRequestDelete")
    look_up(&triton.InferenceRequestCancel, "TRITONSERVER_InferenceRequestCancel")
    look_up(&triton.InferenceRequestSetId, "TRITONSERVER_InferenceRequestSetId")
    look_up(&triton.InferenceRequestSetFlags, "TRITONSERVER_InferenceRequestSetFlags")
    look_up(&triton.InferenceRequestSetCorrelationId, "TRITONSERVER_InferenceRequestSetCorrelationId")
    look_up(&triton.InferenceRequestSetCorrelationIdString, "TRITONSERVER_InferenceRequestSetCorrelationIdString")
    look_up(&triton.InferenceRequestSetPriorityUInt64, "TRITONSERVER_InferenceRequestSetPriorityUInt64")
    look_up(&triton.InferenceRequestAddInput, "TRITONSERVER_InferenceRequestAddInput")
    look_up(&triton.InferenceRequestAppendInputData, "TRITONSERVER_InferenceRequestAppendInputData")
    look_up(&triton.InferenceRequestAddRequestedOutput, "TRITONSERVER_InferenceRequestAddRequestedOutput")
    look_up(&triton.InferenceRequestSetReleaseCallback, "TRITONSERVER_InferenceRequestSetReleaseCallback")
    look_up(&triton.InferenceRequestSetResponseCallback, "TRITONSERVER_InferenceRequestSetResponseCallback")
    look_up(&triton.InferenceRequestSetStringParameter, "TRITONSERVER_InferenceRequestSetStringParameter")
    look_up(&triton.InferenceRequestSetIntParameter, "TRITONSERVER_InferenceRequestSetIntParameter")
    look_up(&triton.InferenceRequestSetBoolParameter, "TRITONSERVER_InferenceRequestSetBoolParameter")
    look_up(&triton.InferenceRequestSetDoubleParameter, "TRITONSERVER_InferenceRequestSetDoubleParameter")
    look_up(&triton.InferenceResponseDelete, "TRITONSERVER_InferenceResponseDelete")
    look_up(&triton.InferenceResponseError, "TRITONSERVER_InferenceResponseError")
    look_up(&triton.InferenceResponseModel, "TRITONSERVER_InferenceResponseModel")
    look_up(&triton.InferenceResponseParameterCount, "TRITONSERVER_InferenceResponseParameterCount")
    look_up(&triton.InferenceResponseParameter, "TRITONSERVER_InferenceResponseParameter")
    look_up(&triton.InferenceResponseOutputCount, "TRITONSERVER_InferenceResponseOutputCount")
    look_up(&triton.InferenceResponseOutput, "TRITONSERVER_InferenceResponseOutput")
    look_up(
        &triton.InferenceRequestAppendInputDataWithHostPolicy,
        "TRITONSERVER_InferenceRequestAppendInputDataWithHostPolicy",
    )
    look_up(
        &triton.InferenceResponseOutputClassificationLabel,
        "TRITONSERVER_InferenceResponseOutputClassificationLabel",
    )
    look_up(&triton.InferenceTraceTensorNew, "TRITONSERVER_InferenceTraceTensorNew")
    look_up(&triton.InferenceTraceDelete, "TRITONSERVER_InferenceTraceDelete")
    look_up(&triton.InferenceTraceId, "TRITONSERVER_InferenceTraceId")
    look_up(&triton.InferenceTraceParentId, "TRITONSERVER_InferenceTraceParentId")
    look_up(&triton.InferenceTraceModelName, "TRITONSERVER_InferenceTraceModelName")
    look_up(&triton.InferenceTraceModelVersion, "TRITONSERVER_InferenceTraceModelVersion")
    look_up(&triton.InferenceTraceContext, "TRITONSERVER_InferenceTraceContext")
    look_up(&triton.InferenceTraceReportActivity, "TRITONSERVER_InferenceTraceReportActivity")
    look_up(&triton.ServerInferAsync, "TRITONSERVER_ServerInferAsync")

    look_up(&backend.BackendAttributeAddPreferredInstanceGroup, "TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup")
    look_up(&backend.ModelName, "TRITONBACKEND_ModelName")
    look_up(&backend.ModelVersion, "TRITONBACKEND_ModelVersion")
    look_up(&backend.ModelRepository, "TRITONBACKEND_ModelRepository")
    look_up(&backend.ModelConfig, "TRITONBACKEND_ModelConfig")
    look_up(&backend.ModelSetConfig, "TRITONBACKEND_ModelSetConfig")
    look_up(&backend.ModelState, "TRITONBACKEND_ModelState")
    look_up(&backend.ModelSetState, "TRITONBACKEND_ModelSetState")
    look_up(&backend.ModelInstanceName, "TRITONBACKEND_ModelInstanceName")
    look_up(&backend.ModelInstanceKind, "TRITONBACKEND_ModelInstanceKind")
    look_up(&backend.ModelInstanceDeviceId, "TRITONBACKEND_ModelInstanceDeviceId")
    look_up(&backend.ModelInstanceModel, "TRITONBACKEND_ModelInstanceModel")
    look_up(&backend.ModelInstanceState, "TRITONBACKEND_ModelInstanceState")
    look_up(&backend.ModelInstanceSetState, "TRITONBACKEND_ModelInstanceSetState")
    look_up(&backend.ModelInstanceReportStatistics, "TRITONBACKEND_ModelInstanceReportStatistics")
    look_up(&backend.ModelInstanceReportBatchStatistics, "TRITONBACKEND_ModelInstanceReportBatchStatistics")
    look_up(&backend.RequestId, "TRITONBACKEND_RequestId")
    look_up(&backend.RequestFlags, "TRITONBACKEND_RequestFlags")
    look_up(&backend.RequestCorrelationId, "TRITONBACKEND_RequestCorrelationId")
    look_up(&backend.RequestCorrelationIdString, "TRITONBACKEND_RequestCorrelationIdString")
    look_up(&backend.RequestParameterCount, "TRITONBACKEND_RequestParameterCount")
    look_up(&backend.RequestParameter, "TRITONBACKEND_RequestParameter")
    look_up(&backend.RequestInputCount, "TRITONBACKEND_RequestInputCount")
    look_up(&backend.RequestInput, "TRITONBACKEND_RequestInput")
    look_up(&backend.RequestInputByIndex, "TRITONBACKEND_RequestInputByIndex")
    look_up(&backend.RequestOutputCount, "TRITONBACKEND_RequestOutputCount")
    look_up(&backend.RequestOutputName, "TRITONBACKEND_RequestOutputName")
    look_up(&backend.RequestTrace, "TRITONBACKEND_RequestTrace")
    look_up(&backend.RequestRelease, "TRITONBACKEND_RequestRelease")
    look_up(&backend.InputProperties, "TRITONBACKEND_InputProperties")
    look_up(&backend.InputBuffer, "TRITONBACKEND_InputBuffer")
    look_up(&backend.ResponseFactoryNew, "TRITONBACKEND_ResponseFactoryNew")
    look_up(&backend.ResponseFactoryDelete, "TRITONBACKEND_ResponseFactoryDelete")
    look_up(&backend.ResponseFactoryIsCancelled, "TRITONBACKEND_ResponseFactoryIsCancelled")
    look_up(&backend.ResponseFactorySendFlags, "TRITONBACKEND_ResponseFactorySendFlags")
    look_up(&backend.ResponseNewFromFactory, "TRITONBACKEND_ResponseNewFromFactory")
    look_up(&backend.ResponseDelete, "TRITONBACKEND_ResponseDelete")
    look_up(&backend.ResponseOutput, "TRITONBACKEND_ResponseOutput")
    look_up(&backend.ResponseSetStringParameter, "TRITONBACKEND_ResponseSetStringParameter")
    look_up(&backend.ResponseSetIntParameter, "TRITONBACKEND_ResponseSetIntParameter")
    look_up(&backend.ResponseSetBoolParameter, "TRITONBACKEND_ResponseSetBoolParameter")
    look_up(&backend.ResponseSetDoubleParameter, "TRITONBACKEND_ResponseSetDoubleParameter")
    look_up(&backend.ResponseSend, "TRITONBACKEND_ResponseSend")
    look_up(&backend.OutputBuffer, "TRITONBACKEND_OutputBuffer")
    create_allocator()
    create_placing_allocator()


cdef str text_of(const char* text):
    return PyUnicode_DecodeUTF8(text, strlen(text), "backslashreplace")


cdef object take_error(Error* error):
    """Turns Triton's error into ours, and deletes it."""
    try:
        return error_for(triton.ErrorCode(error), text_of(triton.ErrorMessage(error)))
    finally:
        triton.ErrorDelete(error)


cdef inline int check(Error* error) except -1:
    if error:
        raise take_error(error)
    return 0


cdef inline bint succeeds(Error* error) noexcept nogil:
    if error:
        triton.ErrorDelete(error)
    return not error


def check_status(uintptr_t error):
    check(<Error*>error)
