cdef enum:
    TURN_NS = 200_000  # How long a reader may take buffered responses before others get the loop.


@cython.final
cdef class Stream:
    """The responses to one request, in order. Closing or dropping it cancels the request."""

    cdef Call call  # It never points back, so that dropping the stream is noticed at once.
    cdef uint64_t turn_ends
    cdef object __weakref__

    def __cinit__(self, Call call not None):
        self.call = call
        call.is_stream = True

    def __del__(self):
        if self.call is not None:
            self.call.abandon(None)

    cdef int open(self) except -1:
        try:
            if self.call.stage <= PREPARED and not self.call.is_over:
                self.call.start()
        except BaseException:
            self.call.abandon(None)
            raise
        return 0

    async def __aenter__(self):
        self.open()
        return self

    async def __aexit__(self, *exception):
        self.call.abandon(None)

    async def aclose(self):
        self.call.abandon(None)

    def __aiter__(self):
        return self

    def __anext__(self):
        cdef Read read = Read.__new__(Read)
        read.stream = self
        return read


@cython.final
@cython.no_gc
@cython.internal
cdef class Read(Pending):
    """The coroutine behind one `anext`. A buffered response needs no trip through the loop."""

    cdef Stream stream
    cdef bint has_waited

    cdef object advance(self):
        cdef Stream stream = self.stream
        cdef Call call = stream.call
        if call.stage <= PREPARED:
            stream.open()
        if call.first:
            if self.has_waited:
                stream.turn_ends = now_ns() + TURN_NS
            elif now_ns() > stream.turn_ends:
                self.has_waited = True
                return None
            try:
                return call.take()
            except TritonError:
                call.abandon(None)
                raise
        if call.is_over:
            call.stop_timer()
            failure, call.failure = call.failure, None
            raise StopAsyncIteration if failure is None else failure
        if call.waiter is not None and not call.waiter.is_done:
            raise RuntimeError("another task is already waiting for this stream")
        if get_running_loop() is not call.mailbox.loop:
            raise RuntimeError("a stream must be read on the event loop that started it")
        self.has_waited = True
        return call.wait()

    cpdef close(self):
        # A later read raises, so that a stream that was cut short never looks whole.
        if self.has_waited:
            self.stream.call.waiter = None
            self.stream.call.cancel()


end_awaits_cheaply(Read)
