cdef enum:
    LENGTH_PREFIX = 4  # Each element of a BYTES tensor follows its length.


cdef inline const char* string_at(Port port, PyObject* item, Py_ssize_t* size) except NULL:
    if isinstance(<object>item, bytes):
        size[0] = PyBytes_GET_SIZE(<object>item)
        return PyBytes_AS_STRING(<object>item)
    if not isinstance(<object>item, str):
        raise InvalidArgumentError(f"{port.label}: expected str or bytes, got {shorten(<object>item)}")
    try:
        return PyUnicode_AsUTF8AndSize(<object>item, size)
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{port.label}: {error}") from None


cdef int encode_strings(Payload payload, cnp.ndarray array) except -1:
    array = cnp.PyArray_GETCONTIGUOUS(array)
    # No Python code runs between the two passes, so the elements can't change.
    cdef PyObject** items = <PyObject**>cnp.PyArray_DATA(array)
    cdef Py_ssize_t index, length, count = cnp.PyArray_SIZE(array)
    cdef size_t size = 0
    for index in range(count):
        string_at(payload.port, items[index], &length)
        if length > 0xFFFF_FFFF:
            raise InvalidArgumentError(f"{payload.port.label}: a string is over Triton's limit of 4 GiB")
        size += LENGTH_PREFIX + length
    payload.hold(new_buffer(size), size)

    cdef char* cursor = <char*>payload.data
    cdef const char* string
    cdef uint32_t prefix
    for index in range(count):
        string = string_at(payload.port, items[index], &length)
        prefix = length
        memcpy(cursor, &prefix, LENGTH_PREFIX)
        memcpy(cursor + LENGTH_PREFIX, string, length)
        cursor += LENGTH_PREFIX + length
    return 0


cdef inline uint32_t length_at(const char* cursor) noexcept nogil:
    cdef uint32_t length
    memcpy(&length, cursor, LENGTH_PREFIX)
    return length


cdef bint strings_fill(const char* data, size_t size, int64_t count) noexcept nogil:
    cdef size_t offset = 0
    while count and offset + LENGTH_PREFIX <= size:
        offset += LENGTH_PREFIX + <size_t>length_at(data + offset)
        count -= 1
    return count == 0 and offset == size


cdef cnp.ndarray decode_strings(const char* cursor, const int64_t* shape, int rank, bint as_text):
    cdef cnp.ndarray array = cnp.PyArray_SimpleNew(rank, <cnp.npy_intp*>shape, cnp.NPY_OBJECT)
    cdef PyObject** items = <PyObject**>cnp.PyArray_DATA(array)
    cdef Py_ssize_t index, length
    for index in range(cnp.PyArray_SIZE(array)):
        length = length_at(cursor)
        cursor += LENGTH_PREFIX
        if as_text:
            item = <object>PyUnicode_DecodeUTF8(cursor, length, NULL)
        else:
            item = PyBytes_FromStringAndSize(cursor, length)
        cursor += length
        Py_INCREF(item)
        Py_XDECREF(items[index])
        items[index] = <PyObject*>item
    return array
