cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_mutexattr_t:
        pass
    enum: PTHREAD_MUTEX_ADAPTIVE_NP
    int pthread_mutexattr_init(pthread_mutexattr_t*)
    int pthread_mutexattr_settype(pthread_mutexattr_t*, int)
    int pthread_mutex_init(pthread_mutex_t*, const pthread_mutexattr_t*)
    int lock "pthread_mutex_lock"(pthread_mutex_t*)
    int try_lock "pthread_mutex_trylock"(pthread_mutex_t*)
    int unlock "pthread_mutex_unlock"(pthread_mutex_t*)
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef extern from "<sys/eventfd.h>" nogil:
    enum: EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int, int)
    int eventfd_read(int, uint64_t*)
    int eventfd_write(int, uint64_t)

cdef extern from "<malloc.h>" nogil:
    int malloc_trim(size_t)

cdef extern from * nogil:
    """
    #define add_atomically(counter, change) __atomic_add_fetch(counter, change, __ATOMIC_ACQ_REL)
    #define read_atomically(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
    """
    int64_t add_atomically(int64_t*, int64_t)
    int64_t read_atomically(int64_t*)
    void prefetch "__builtin_prefetch"(const void*)
    int leading_zeros "__builtin_clzll"(uint64_t)
    bint product_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*)


cdef void init_lock(pthread_mutex_t* mutex) noexcept nogil:
    # Our locks are held for nanoseconds, so a few retries beat a sleep in the kernel.
    cdef pthread_mutexattr_t attributes
    pthread_mutexattr_init(&attributes)
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP)
    pthread_mutex_init(mutex, &attributes)


cdef inline uint64_t now_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000ULL + now.tv_nsec


cdef inline void copy_bytes(void* target, const void* source, size_t size) noexcept:
    # Below this size, handing the GIL over takes longer than the copy.
    if size >= 256 << 10:
        with nogil:
            memcpy(target, source, size)
    elif size:
        memcpy(target, source, size)


cdef struct LiveCounts:
    int64_t mailboxes
    int64_t models
    int64_t instances
    int64_t traces

cdef LiveCounts live  # Changed only under the GIL.


def live_objects():
    """How many native objects of each kind exist. All zero once servers are closed and results dropped."""
    cdef dict counts = live
    return counts | {"requests": len(calls), "jobs": len(open_jobs), "buffers": blocks_in_use()}
