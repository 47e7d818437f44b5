# A model in Python takes turns on the GIL with its caller, so a second core gains a quick one nothing,
# and waking that core costs several times the model's own work. So the caller has the model's
# thread wake on its own core, and yields that core when it has nothing else to do.

cdef extern from "<sched.h>" nogil:
    ctypedef struct cpu_set_t:
        pass
    cdef struct sched_param:
        int sched_priority
    enum: SCHED_OTHER, SCHED_BATCH
    void CPU_ZERO(cpu_set_t*)
    void CPU_SET(int, cpu_set_t*)
    bint CPU_ISSET(int, cpu_set_t*)
    int sched_getaffinity(int thread, size_t, cpu_set_t*)
    int sched_setaffinity(int thread, size_t, const cpu_set_t*)
    int sched_getscheduler(int thread)
    int sched_setscheduler(int thread, int policy, const sched_param*)
    int sched_getcpu()
    int sched_yield()

cdef extern from "<unistd.h>" nogil:
    int gettid()
    int usleep(unsigned)

cdef extern from * nogil:
    """
    static __thread PyObject *this_pace;
    """
    PyObject* this_pace  # This thread's Pace, if it runs our backend. Ours, until the thread ends.

cdef enum:
    QUICK_NS = 100_000            # A longer call may be native code, which should run beside the loop.
    NS_FOR_EACH_RESPONSE = 5_000  # Our own share of a call, all of it under the GIL.
    MODELS_TURN_NS = 250_000      # Then the caller reads the responses, while they are in its cache.
    SAVED_NS = 20_000             # By a hand-off, for each request.
    NOISE_NS = 200_000            # A yield that loses more gave the core to some other work.
    MOST_CREDIT_NS = 5_000_000
    PAUSE_FOR_EACH_LOST = 20      # Once losses outweigh savings, hand-offs stop this many times as long.
    STARVED_NS = 2_000_000        # A caller whose mail waits this long is not getting the GIL.
    REST_MICROSECONDS = 50

cdef struct Handoffs:
    int64_t credit             # Time saved, less time lost.
    uint64_t paused_until
    bint is_yielding           # A caller is waiting for its core,
    int yielded_core           # which is this one.
    uint64_t first_call_began  # Since the last yield.
    uint64_t last_call_ended

cdef Handoffs handoffs

# What a model's thread does for its caller between two calls.
cdef enum Turn:
    GO_ON
    YIELD  # The caller waits for this core.
    REST   # It waits on another, and is too slow to catch the GIL in the moment that it is free.


@cython.final
@cython.internal
cdef class TritonThread:
    """A thread of Triton's that can be bound to a core while it waits."""

    cdef int64_t id          # Zero until it is known, and once it has ended.
    cdef int core            # That it is bound to, or -1.
    cdef cpu_set_t allowed   # What it may use otherwise.

    def __cinit__(self):
        self.core = -1

    cdef bint bind(self, int core) noexcept:
        """Has it wake on this core, and says whether it will."""
        cdef cpu_set_t only
        if not read_atomically(&self.id):
            return False
        if self.core == core:
            return True
        if self.core < 0 and (
            sched_getscheduler(self.id) != SCHED_OTHER or sched_getaffinity(self.id, sizeof(only), &self.allowed)
        ):
            return False
        CPU_ZERO(&only)
        CPU_SET(core, &only)
        if not CPU_ISSET(core, &self.allowed) or sched_setaffinity(self.id, sizeof(only), &only):
            return False
        if self.core < 0:
            self.set_policy(SCHED_BATCH)  # Or its waking would preempt the caller, which holds the GIL.
        self.core = core
        return True

    cdef void unbind(self) noexcept:
        if self.core >= 0 and self.id:
            self.core = -1
            sched_setaffinity(self.id, sizeof(cpu_set_t), &self.allowed)
            self.set_policy(SCHED_OTHER)

    cdef void set_policy(self, int policy) noexcept:
        cdef sched_param priority = sched_param(0)
        sched_setscheduler(self.id, policy, &priority)


@cython.final
@cython.internal
cdef class Pace:
    """How long the calls on one instance's thread take, which decides where it wakes."""

    cdef TritonThread thread
    cdef TritonThread batcher  # Which requests pass through first, if the model has one.
    cdef int64_t typical_ns
    cdef uint64_t began
    cdef int64_t responses     # Sent from this thread since then.
    cdef uint64_t mail_since   # When the caller's oldest unread mail came, or zero.
    cdef uint64_t rested
    cdef bint is_quick, is_running

    def __cinit__(self):
        self.thread = TritonThread()
        self.thread.id = gettid()
        self.typical_ns = 8 * QUICK_NS  # Slow until it has shown otherwise.

    cdef void begin_call(self, uint64_t now) noexcept:
        self.is_running = True
        self.thread.unbind()  # Neither the model nor a thread that it starts is to inherit any of this.
        self.began = now
        self.responses = self.mail_since = 0
        handoffs.first_call_began = handoffs.first_call_began or now

    cdef Turn end_call(self) noexcept:
        self.is_running = False
        cdef uint64_t now = now_ns()
        cdef int64_t ours = self.responses * NS_FOR_EACH_RESPONSE
        cdef int64_t took = min(max(<int64_t>(now - self.began) - ours, 0), <int64_t>8 * QUICK_NS)
        handoffs.last_call_ended = now
        self.typical_ns += (took - self.typical_ns) // 16
        self.is_quick = self.typical_ns < QUICK_NS and now > handoffs.paused_until
        if not self.is_quick:
            self.batcher.unbind()
        if self.mail_since and now - max(self.mail_since, self.rested) > STARVED_NS:
            self.rested = now
            return REST
        cdef bint has_callers_core = handoffs.is_yielding and handoffs.yielded_core == sched_getcpu()
        return YIELD if has_callers_core and now - handoffs.first_call_began > MODELS_TURN_NS else GO_ON


cdef bint summon_quick(list paces) noexcept:
    """Brings a model's quick threads to this core, and says whether any is worth yielding to."""
    cdef Pace pace
    cdef int core = sched_getcpu()
    cdef bint is_near = False
    for pace in paces:
        if pace.is_quick and not pace.is_running and pace.thread.bind(core):
            pace.batcher.bind(core)
            is_near = True
    handoffs.credit = min(handoffs.credit + is_near * SAVED_NS, <int64_t>MOST_CREDIT_NS)
    return is_near


cdef void yield_core() noexcept:
    cdef uint64_t began = now_ns()
    handoffs.first_call_began = handoffs.last_call_ended = 0
    handoffs.is_yielding, handoffs.yielded_core = True, sched_getcpu()
    for _ in range(2):  # The first turn may go to a batcher.
        if not handoffs.first_call_began:
            with nogil:
                sched_yield()
    handoffs.is_yielding = False
    cdef uint64_t now = now_ns()
    cdef int64_t lost = now - began
    if handoffs.first_call_began:
        lost -= (handoffs.last_call_ended or now) - handoffs.first_call_began
    if lost > NOISE_NS:
        handoffs.credit -= min(lost, <int64_t>2 * MOST_CREDIT_NS)
    if handoffs.credit < 0:
        handoffs.paused_until = now - PAUSE_FOR_EACH_LOST * handoffs.credit
        handoffs.credit = 0


cdef inline void take_turn(Turn turn) noexcept nogil:
    if turn == YIELD:
        sched_yield()
    elif turn == REST:
        usleep(REST_MICROSECONDS)
