cdef extern from "Python.h":
    ctypedef struct IteratorType "PyTypeObject":
        void* tp_iternext
    void set_exception "PyErr_SetObject"(object, object)


@cython.internal
cdef class Pending:
    """A coroutine that ends with a Response."""

    cdef object advance(self):
        """The Response, or else what the task is to wait for: a Waiter, or None for one turn."""

    cpdef close(self):
        """Called when the awaiting task is cancelled or dropped."""

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        return self.advance()

    def send(self, ignored):
        return next(self)

    def throw(self, error, *legacy):
        self.close()
        raise error


cdef PyObject* step_pending(Pending pending) except? NULL:
    outcome = pending.advance()
    if type(outcome) is Response:
        set_exception(StopIteration, outcome)
        return NULL
    Py_INCREF(outcome)
    return <PyObject*>outcome


cdef void end_awaits_cheaply(type kind) noexcept:
    # `raise StopIteration` in Cython builds a traceback, which costs as much as the response.
    (<IteratorType*>kind).tp_iternext = <void*>step_pending
