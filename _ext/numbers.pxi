cdef bint is_few_plain_numbers(value, int datatype) noexcept:
    """Whether numpy's own conversion is sure to be exact. Checking afterwards costs a short list most."""
    cdef bint takes_floats = datatype == TYPE_FP32 or datatype == TYPE_FP64
    if not takes_floats and datatype != TYPE_INT32 and datatype != TYPE_INT64:
        return False
    return room_after(value, takes_floats, 1024, MAX_RANK) >= 0


cdef Py_ssize_t room_after(value, bint takes_floats, Py_ssize_t room, int depth) noexcept:
    cdef int overflow
    cdef long number
    if type(value) is float:
        return room - 1 if takes_floats and -1e38 < <double>value < 1e38 else -1
    if type(value) is int:
        number = PyLong_AsLongAndOverflow(value, &overflow)
        return room - 1 if not overflow and -(1 << 24) <= number <= 1 << 24 else -1
    if type(value) is not list or not depth or len(<list>value) > room:
        return -1
    room -= 1
    for item in <list>value:
        if room >= 0:
            room = room_after(item, takes_floats, room, depth - 1)
    return room


cdef cnp.ndarray plain_array(value, cnp.dtype dtype, str label):
    try:
        return np.array(value, dtype)
    except ValueError:  # Ragged.
        return to_array(value, dtype, label)
