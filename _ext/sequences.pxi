# Our stateful models turn Triton's idle timer off, and that timer is also what makes it forget an id.
# So Triton sees only aliases, which are reused, and we end the sequences that callers abandon.

@cython.final
cdef class Sequences:
    """The open sequences of those models, each by its model and its caller's id."""

    cdef dict aliases
    cdef list free_aliases
    cdef int64_t last_alias
    cdef dict last_steps  # Of those that no `async with` holds: the call, and when it landed.

    def __cinit__(self):
        self.aliases = {}
        self.free_aliases = []
        self.last_steps = {}

    cdef object alias_for(self, Call call):
        cdef Options options = call.options
        key = call.model, options.sequence_id
        options.opens_sequence = key not in self.aliases
        if options.opens_sequence:
            if not options.sequence_flags & SEQUENCE_START:
                raise InvalidArgumentError(
                    f"model {call.model!r} has no open sequence {shorten(options.sequence_id)}: "
                    "its first request needs the START flag"
                )
            if not self.free_aliases:
                self.last_alias += 1
                self.free_aliases.append(self.last_alias)
            self.aliases[key] = self.free_aliases.pop()
        return self.aliases.pop(key) if options.sequence_flags & SEQUENCE_END else self.aliases[key]

    cdef int note_landing(self, Call call) except -1:
        cdef Options options = call.options
        key = call.model, options.sequence_id
        cdef bint ends = options.sequence_flags & SEQUENCE_END
        if not call.flight.saw_final and not options.only_ends_sequence:  # Triton refused it.
            ends = options.opens_sequence
            if ends:
                self.aliases.pop(key, None)
            else:
                self.aliases[key] = options.alias
        elif not ends and options.sequence is not None:
            self.last_steps[key] = call, now_ns()
        if ends:
            self.free_aliases.append(options.alias)
        if key not in self.aliases:
            self.last_steps.pop(key, None)
        return 0

    def take_abandoned(self, double idle_for, model=None):
        """The calls that would end the sequences that have been idle for so many seconds."""
        steps = self.last_steps.copy()
        cdef uint64_t now = now_ns()
        keys = [
            key for key, (_, landed) in steps.items()
            if model in (None, key[0]) and (now - <uint64_t>landed) / 1e9 >= idle_for
        ]
        return [step[0].closing_call() for key in keys if (step := self.last_steps.pop(key, None))]
