@cython.final
cdef class Route:
    """What a request needs to know of one loaded model."""

    cdef readonly Signature latest
    cdef readonly Admission admission
    cdef readonly bint is_stateful
    cdef readonly bint has_text_ids
    cdef bint never_idles_out  # Its sequences last until they are ended.
    cdef dict versions
    cdef bint reaches_our_backend
    cdef Traits traits
    cdef bint has_labels
    cdef object priority_levels
    cdef CacheIndex cache
    cdef frozenset gpu_inputs  # Those that the model can read from a GPU.
    cdef list paces            # Of the quick threads that have served its requests.

    def __cinit__(
        self, signatures, Admission admission not None, *, bint reaches_our_backend, bint is_stateful,
        bint has_text_ids, bint never_idles_out, str cancelling, bint drops_parameters, bint has_labels,
        priority_levels, Py_ssize_t cache_entries, frozenset gpu_inputs,
    ):
        self.versions = {signature.version: signature for signature in signatures}
        self.latest = self.versions[max(self.versions)]
        self.admission = admission
        self.reaches_our_backend = reaches_our_backend
        self.is_stateful = is_stateful
        self.has_text_ids = has_text_ids
        self.never_idles_out = never_idles_out
        self.traits = Traits({"at once": AT_ONCE, "on response": ON_RESPONSE, "never": NEVER}[cancelling], drops_parameters)
        self.has_labels = has_labels
        self.priority_levels = priority_levels
        self.gpu_inputs = gpu_inputs
        self.paces = []
        self.cache = CacheIndex(cache_entries) if cache_entries else None

    cpdef Signature version(self, version):
        if version not in self.versions:
            raise NotFoundError(
                f"model {self.latest.name!r} has no version {version}: "
                f"expected one of {sorted(self.versions)}"
            )
        return self.versions[version]

    cdef int add_pace(self, Pace pace) except -1:
        if pace not in self.paces:
            self.paces = [each for each in self.paces if (<Pace>each).thread.id] + [pace]
        return 0

    cdef int check_priority(self, priority) except -1:
        # Triton would quietly use the default level instead.
        if self.priority_levels and priority > self.priority_levels:
            raise InvalidArgumentError(
                f"priority: expected 1 (first) to {self.priority_levels}, got {priority}"
            )
        return 0
