# This extension is also a Triton backend: the core opens it through a link, finds it already
# loaded, and calls the functions below on its own threads.

cdef extern from * nogil:
    """
    extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
    extern void *__dso_handle;
    #define at_thread_exit(function, argument) __cxa_thread_atexit_impl(function, argument, &__dso_handle)
    """
    int at_thread_exit(void (*)(void*) noexcept nogil, void*)

cdef extern from "Python.h" nogil:
    enum: PyGILState_LOCKED
    int PyGILState_Ensure()
    void PyGILState_Release(int)


cdef void adopt_thread() noexcept with gil:
    global this_pace
    PyGILState_Ensure()  # Once more than it is released, so that one Python state serves every batch.
    pace = Pace()
    Py_INCREF(pace)
    this_pace = <PyObject*>pace
    at_thread_exit(disown_thread, this_pace)


cdef void disown_thread(void* pace) noexcept with gil:
    (<Pace>pace).thread.id = 0
    Py_DECREF(<Pace>pace)
    PyGILState_Release(PyGILState_LOCKED)


cdef object load_model


def set_loader(loader):
    """Names the function that turns `(name, version, folder, config)` into a loaded model."""
    global load_model
    load_model = loader


@cython.final
@cython.internal
cdef class Instance:
    cdef ModelInstance* handle  # Triton's. NULL once finalised, which open jobs can outlive.
    cdef object model
    cdef Signature signature
    cdef object executor
    cdef object execute
    cdef TritonThread batcher
    cdef int input_place        # Where the model gets its numeric inputs.


cdef dict read_config(Model* model):
    cdef Message* message
    cdef const char* text
    cdef size_t size
    check(backend.ModelConfig(model, 1, &message))
    try:
        check(triton.MessageSerializeToJson(message, &text, &size))
        return json.loads(text[:size])
    finally:
        triton.MessageDelete(message)


cdef int write_config(Model* model, dict config) except -1:
    cdef bytes text = json.dumps(config).encode()
    cdef Message* message
    check(triton.MessageNewFromSerializedJson(&message, text, len(text)))
    try:
        return check(backend.ModelSetConfig(model, 1, message))
    finally:
        triton.MessageDelete(message)


cdef Error* lifecycle_error(error, Model* model) noexcept:
    cdef const char* name
    backend.ModelName(model, &name)
    return to_triton_error(error, f"model {text_of(name)!r}")


cdef public Error* TRITONBACKEND_GetBackendAttribute(void* owner, void* attributes) noexcept nogil:
    # Otherwise a model with no instance group gets GPU instances wherever there is a GPU.
    return backend.BackendAttributeAddPreferredInstanceGroup(attributes, INSTANCE_CPU, 1, NULL, 0)


cdef public Error* TRITONBACKEND_ModelInitialize(Model* model) noexcept with gil:
    cdef const char* name
    cdef const char* folder
    cdef uint64_t version
    cdef int artifact
    backend.ModelName(model, &name)
    backend.ModelVersion(model, &version)
    backend.ModelRepository(model, &artifact, &folder)
    try:
        loaded = load_model(text_of(name), version, os.fsdecode(<bytes>folder), read_config(model))
        # Triton finalises a model even when this fails, so it owns the reference from here.
        Py_INCREF(loaded)
        backend.ModelSetState(model, <void*>loaded)
        live.models += 1
        completed = loaded.complete_config()
        if completed is not None:
            write_config(model, completed)
            loaded.config = read_config(model)
    except BaseException as error:
        return lifecycle_error(error, model)
    return NULL


cdef public Error* TRITONBACKEND_ModelFinalize(Model* model) noexcept with gil:
    cdef void* state = NULL
    backend.ModelState(model, &state)
    if not state:
        return NULL
    loaded = <object>state
    Py_DECREF(loaded)
    batcher_of(loaded).id = 0
    try:
        loaded.close()
    except BaseException as error:
        return lifecycle_error(error, model)
    finally:
        loaded = None
        live.models -= 1
    return NULL


cdef public Error* TRITONBACKEND_ModelInstanceInitialize(ModelInstance* handle) noexcept with gil:
    cdef Model* model
    cdef void* state
    cdef const char* name
    cdef int kind
    cdef int32_t device
    backend.ModelInstanceModel(handle, &model)
    backend.ModelState(model, &state)
    backend.ModelInstanceName(handle, &name)
    backend.ModelInstanceKind(handle, &kind)
    backend.ModelInstanceDeviceId(handle, &device)
    cdef Instance instance = Instance.__new__(Instance)
    try:
        instance.handle = handle
        instance.model = <object>state
        instance.signature = instance.model.signature
        instance.batcher = batcher_of(instance.model)
        instance.input_place = device if kind == INSTANCE_GPU and instance.model.takes_tensors else CPU
        instance.executor = instance.model.create_instance(
            text_of(name), ("AUTO", "CPU", "GPU", "MODEL")[kind], device
        )
        instance.execute = instance.executor.execute
    except BaseException as error:
        return lifecycle_error(error, model)
    Py_INCREF(instance)
    live.instances += 1
    return backend.ModelInstanceSetState(handle, <void*>instance)


cdef public Error* TRITONBACKEND_ModelInstanceFinalize(ModelInstance* handle) noexcept with gil:
    cdef Model* model
    cdef void* state = NULL
    backend.ModelInstanceState(handle, &state)
    if not state:
        return NULL
    cdef Instance instance = <Instance>state
    Py_DECREF(instance)
    instance.handle = NULL
    try:
        instance.executor.close()
    except BaseException as error:
        backend.ModelInstanceModel(handle, &model)
        return lifecycle_error(error, model)
    finally:
        instance.model = instance.executor = instance.execute = None
        live.instances -= 1
    return NULL


cdef public Error* TRITONBACKEND_ModelInstanceExecute(
    ModelInstance* handle, Request** requests, uint32_t count
) noexcept nogil:
    cdef void* state
    cdef Turn turn
    cdef Factory* pin  # The core crashes if the model is deleted before this call has returned.
    if not this_pace:
        adopt_thread()
    backend.ModelInstanceState(handle, &state)
    backend.ResponseFactoryNew(&pin, requests[0])
    with gil:
        execute(<Instance>state, <Pace>this_pace, requests, count)
        turn = (<Pace>this_pace).end_call()
    take_turn(turn)
    return backend.ResponseFactoryDelete(pin)


cdef int execute(Instance instance, Pace pace, Request** requests, uint32_t count) except -1:
    cdef Execution execution = Execution.__new__(Execution)
    cdef Job job
    cdef list jobs = []
    cdef uint32_t index
    execution.instance = instance
    execution.started = now_ns()
    pace.batcher = instance.batcher
    pace.begin_call(execution.started)
    for index in range(count):
        job = Job.__new__(Job)
        try:
            job.open(requests[index], execution)
        except TritonError as error:
            job.fail(error)
            continue
        execution.rows += job.rows
        jobs.append(job)
        if job.call is not None:
            pace.mail_since = pace.mail_since or unread_since(job.call.mailbox.inbox)
            if pace.is_quick:
                job.call.route.add_pace(pace)
    try:
        instance.execute(jobs)
    except BaseException as error:
        for job in jobs:
            job.fail(error)
    return 0
