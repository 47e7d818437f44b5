# Parameters with this prefix pass between our two sides, and neither callers nor models see them.
cdef str PRIVATE_PREFIX = "asynctriton_"
cdef const char* CALL_PARAMETER = "asynctriton_call"

cdef struct ParameterSetters:
    Error* (*set_string)(void*, const char*, const char*) noexcept nogil
    Error* (*set_int)(void*, const char*, int64_t) noexcept nogil
    Error* (*set_bool)(void*, const char*, cbool) noexcept nogil
    Error* (*set_double)(void*, const char*, double) noexcept nogil


cdef bytes c_string(value, str what):
    """Text that survives as a C string."""
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{what}: expected str, got {shorten(value)}")
    if "\0" in value:
        raise InvalidArgumentError(f"{what}: Triton can't carry the NUL in {shorten(value)}")
    try:
        return str.encode(value)
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{what}: {error}") from None


cdef object whole_number(value, low, high, str what):
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise InvalidArgumentError(f"{what}: expected an integer, got {shorten(value)}")
    value = int(value)
    if not low <= value <= high:
        came = value if value.bit_length() <= 128 else f"one of {value.bit_length()} bits"
        raise InvalidArgumentError(f"{what}: expected an integer from {low} to {high}, got {came}")
    return value


cdef list read_parameters(parameters, str model):
    """Checks a mapping of parameters, and gives pairs that are ready for Triton."""
    if not isinstance(parameters, (dict, Mapping)):
        raise InvalidArgumentError(
            f"model {model!r}: expected parameters to be a mapping, got {type(parameters).__name__}"
        )
    cdef list pairs = []
    for name, value in parameters.items():
        try:
            pairs.append((parameter_name(name), parameter_value(value)))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"parameter {shorten(name)} of model {model!r}{error}") from None
    return pairs


cdef bytes parameter_name(name):
    cdef bytes encoded = c_string(name, ", its name")
    if name.startswith(PRIVATE_PREFIX):
        raise InvalidArgumentError(f": names that start with {PRIVATE_PREFIX!r} are reserved")
    return encoded


cdef object parameter_value(value):
    if isinstance(value, str):
        return c_string(value, "")
    if isinstance(value, (bool, np.bool)):
        return bool(value)
    if isinstance(value, (int, np.integer)):
        return whole_number(value, -2**63, 2**63 - 1, "")
    if isinstance(value, (float, np.float32, np.float16)):
        return float(value)
    raise InvalidArgumentError(f": expected str, int, float or bool, got {type(value).__name__}")


cdef int set_parameters(void* target, ParameterSetters setters, list pairs) except -1:
    cdef bytes name
    for name, value in pairs:
        if type(value) is bytes:
            check(setters.set_string(target, name, <bytes>value))
        elif type(value) is bool:
            check(setters.set_bool(target, name, value is True))
        elif type(value) is int:
            check(setters.set_int(target, name, value))
        else:
            check(setters.set_double(target, name, value))
    return 0


cdef size_t parameter_size(int kind, const void* value) noexcept nogil:
    if kind == PARAMETER_STRING:
        return strlen(<const char*>value) + 1
    if kind == PARAMETER_BOOL:
        return 1
    return 8 if kind == PARAMETER_INT or kind == PARAMETER_DOUBLE else 0


cdef object parameter_from_triton(int kind, const void* value):
    if kind == PARAMETER_STRING:
        return text_of(<const char*>value)
    if kind == PARAMETER_INT:
        return (<const int64_t*>value)[0]
    if kind == PARAMETER_BOOL:
        return (<const char*>value)[0] != 0
    if kind == PARAMETER_DOUBLE:
        return (<const double*>value)[0]
    raise UnsupportedError(f"Triton's parameter type {kind} is not one that asynctriton knows")
