# A thread with no event loop waits for its call on a mailbox of its own, which saves two trips
# between threads.

cdef extern from "<poll.h>" nogil:
    cdef struct pollfd:
        int fd
        short events
        short revents
    enum: POLLIN
    int poll(pollfd*, unsigned long count, int milliseconds)

cdef enum:
    MOST_LOOPLESS = 64  # Each takes a descriptor.
    LONGEST_POLL_MS = 100  # A signal that comes just before a wait is not handled until it ends.


cdef Mailbox borrow_mailbox(Dispatcher dispatcher):
    dispatcher.check_open_or_draining()
    if dispatcher.spare_mailboxes:
        return dispatcher.spare_mailboxes.pop()
    if len(dispatcher.mailboxes) >= MOST_LOOPLESS:
        return None
    mailbox = Mailbox(None)
    dispatcher.mailboxes[mailbox] = mailbox
    return mailbox


def block_until_answered(Call call not None):
    """The call's response. None if it needs a loop, and has then not been started."""
    call.prepare()
    cdef Options options = call.options
    if call.placement is not None or call.dispatcher.tracing is not None or (
        options is not None and options.trace is not None
    ):
        return None
    cdef Mailbox mailbox = borrow_mailbox(call.dispatcher)
    if mailbox is None:
        return None
    cdef double timeout = 1e9 if options is None or options.timeout is None else options.timeout
    cdef uint64_t deadline = now_ns() + <uint64_t>(timeout * 1e9)
    try:
        call.mailbox = mailbox
        if not call.is_over:
            call.start()
        while not call.is_over:
            call.wait()  # So that another thread that ends the call wakes this one.
            if not wait_for_mail(mailbox, deadline):
                call.time_out()
            mailbox.drain()
    except BaseException:
        call.close()
        raise
    finally:
        if not mailbox.is_closed:
            call.dispatcher.spare_mailboxes.append(mailbox)
    return call.result()


cdef bint wait_for_mail(Mailbox mailbox, uint64_t deadline) except -1:
    """False once the deadline has passed."""
    cdef pollfd wanted = pollfd(mailbox.inbox.fd, POLLIN, 0)
    cdef uint64_t now = now_ns()
    if now >= deadline:
        return False
    cdef int milliseconds = min((deadline - now) // 1_000_000 + 1, <uint64_t>LONGEST_POLL_MS)
    if not mailbox.will_resume:
        with nogil:
            poll(&wanted, 1, milliseconds)
    PyErr_CheckSignals()
    return True
