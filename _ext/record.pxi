# A live Triton response pins its model, so the callback copies what it says into a record in
# pool memory, and deletes it.

cdef enum:
    INLINE_UP_TO = 256  # Smaller outputs move into the record, so that their block is reused hot.
    PAGE_UP_TO = 4096
    LONGEST_GAP_IN_LABELS = 1024

cdef struct RecordedOutput:
    const char* name
    const int64_t* shape
    uint64_t rank
    int datatype
    const char* data
    size_t size
    Block* block        # One reference, the record's. NULL when the data is inline.
    char* labels        # The record's, or NULL: one string for each class, side by side.
    size_t labels_size

cdef struct RecordedParameter:
    const char* name
    int kind
    const void* value

cdef struct Record:
    Event event
    Block* block        # One reference on where the record lies.
    Error* error        # The record's, until it is taken.
    int64_t version
    int64_t cache_entry # Under which the cache has just stored it, if it has.
    int64_t weight      # The memory that it holds.
    uint32_t output_count
    uint32_t parameter_count
    RecordedOutput* outputs
    RecordedParameter* parameters

# A stream's records lie side by side, so that its reader's core fetches them ahead of need.
cdef struct Page:
    Block* block        # One reference, until the stream ends.
    size_t used


cdef inline size_t padded(size_t size) noexcept nogil:
    return (size + 15) & ~<size_t>15


cdef inline void fetch_record(const void* record) noexcept nogil:
    """Starts to bring a small record from the other core's cache."""
    cdef int line
    for line in range(4):
        prefetch(<const char*>record + line * ALIGNMENT)


cdef inline const void* stash(char** cursor, const void* source, size_t size) noexcept nogil:
    cdef char* place = cursor[0]
    if size:
        memcpy(place, source, size)
    cursor[0] += padded(size)
    return place


cdef void read_output(Reply* reply, uint32_t index, RecordedOutput* output) noexcept nogil:
    cdef int memory
    cdef int64_t device
    triton.InferenceResponseOutput(
        reply, index, &output.name, &output.datatype, &output.shape, &output.rank,
        <const void**>&output.data, &output.size, &memory, &device, <void**>&output.block,
    )
    if not output.data:
        output.size = 0  # The backend never asked for a buffer.
    if output.size <= INLINE_UP_TO and memory == MEMORY_CPU:
        output.block = NULL


cdef void read_parameter(Reply* reply, uint32_t index, RecordedParameter* parameter) noexcept nogil:
    triton.InferenceResponseParameter(reply, index, &parameter.name, &parameter.kind, &parameter.value)


cdef size_t record_size(
    Reply* reply, uint32_t output_count, uint32_t parameter_count, RecordedOutput* first
) noexcept nogil:
    """It leaves the first output in `first`, which saves most responses a second reading."""
    cdef RecordedParameter parameter
    cdef uint32_t index
    cdef size_t size = padded(
        sizeof(Record) + output_count * sizeof(RecordedOutput) + parameter_count * sizeof(parameter)
    )
    for index in reversed(range(output_count)):
        read_output(reply, index, first)
        size += padded(strlen(first.name) + 1) + padded(first.rank * sizeof(int64_t))
        if not first.block:
            size += padded(first.size)
    for index in range(parameter_count):
        read_parameter(reply, index, &parameter)
        size += padded(strlen(parameter.name) + 1) + padded(parameter_size(parameter.kind, parameter.value))
    return size


cdef Record* place_record(Page* page, size_t size) noexcept nogil:
    cdef size_t capacity = page.block.capacity if page.block else 0
    cdef size_t wasted = 0
    if page.used + size > capacity:
        wasted = capacity - page.used + sizeof(Block)
        close_page(page)
        page.block = take_block(&host_arena, max(size, min(4 * capacity, <size_t>PAGE_UP_TO)))
        if not page.block:
            return NULL
    cdef Record* record = <Record*>(page.block.data + page.used)
    page.used += size
    fetch_record(<char*>record + size)
    add_atomically(&page.block.references, 1)
    record.block = page.block
    record.weight = size + wasted
    return record


cdef inline void close_page(Page* page) noexcept nogil:
    release_block(page.block)
    page[0] = Page(NULL, 0)


cdef Record* create_record(Reply* reply, Page* page, bint with_parameters) noexcept nogil:
    """NULL when there is no memory."""
    cdef uint32_t index, output_count = 0, parameter_count = 0
    cdef Error* error = triton.InferenceResponseError(reply)
    if not error:
        triton.InferenceResponseOutputCount(reply, &output_count)
        if with_parameters:
            triton.InferenceResponseParameterCount(reply, &parameter_count)
    cdef RecordedOutput first
    cdef Record* record = place_record(page, record_size(reply, output_count, parameter_count, &first))
    if not record:
        succeeds(error)
        return NULL

    cdef const char* model
    triton.InferenceResponseModel(reply, &model, &record.version)
    record.event.kind = RESPONDED
    record.error = error
    record.output_count = output_count
    record.parameter_count = parameter_count
    record.outputs = <RecordedOutput*>(record + 1)
    record.parameters = <RecordedParameter*>(record.outputs + output_count)
    cdef char* cursor = <char*>record + padded(<char*>(record.parameters + parameter_count) - <char*>record)

    cdef RecordedOutput* output
    for index in range(output_count):
        output = &record.outputs[index]
        if index:
            read_output(reply, index, output)
        else:
            output[0] = first
        output.labels = NULL
        output.name = <const char*>stash(&cursor, output.name, strlen(output.name) + 1)
        output.shape = <const int64_t*>stash(&cursor, output.shape, output.rank * sizeof(int64_t))
        if output.block:
            add_atomically(&output.block.references, 1)
            output.block.is_exposed = False  # A backend finishes its copies before it responds.
            record.weight += output.block.capacity
        else:
            output.data = <const char*>stash(&cursor, output.data, output.size)

    cdef RecordedParameter* parameter
    for index in range(parameter_count):
        parameter = &record.parameters[index]
        read_parameter(reply, index, parameter)
        parameter.name = <const char*>stash(&cursor, parameter.name, strlen(parameter.name) + 1)
        parameter.value = stash(&cursor, parameter.value, parameter_size(parameter.kind, parameter.value))
    return record


cdef void record_labels(Record* record, Reply* reply) noexcept nogil:
    """Only a live response can tell the labels of its outputs' classes, and not how many there are."""
    cdef const char* label
    cdef size_t at, last_found
    cdef uint32_t index
    cdef FILE* text
    for index in range(record.output_count):
        text = open_memstream(&record.outputs[index].labels, &record.outputs[index].labels_size)
        at = last_found = 0
        while text and at < last_found + LONGEST_GAP_IN_LABELS:
            label = NULL
            succeeds(triton.InferenceResponseOutputClassificationLabel(reply, index, at, &label))
            if label:
                fputs(label, text)
                last_found = at
            fputc(0, text)
            at += 1
        if text:
            fclose(text)


cdef void release_record(Record* record) noexcept nogil:
    cdef uint32_t index
    succeeds(record.error)
    for index in range(record.output_count):
        release_block(record.outputs[index].block)
        if record.outputs[index].labels:
            free(record.outputs[index].labels)
    release_block(record.block)
