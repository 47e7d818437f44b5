"""Carries an exception to the other process, with its traceback as text."""

import pickle
import sys
import traceback
from contextlib import suppress


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker process."""


class Failure:
    def __init__(self, error: BaseException) -> None:
        self.module, self.name = type(error).__module__, type(error).__name__
        self.message = str(traceback.TracebackException.from_exception(error, limit=0))
        self.traceback = error.__traceback__ and "".join(traceback.format_exception(error))
        self.pickled = b""
        with suppress(Exception):
            self.pickled = pickle.dumps(error)

    def rebuild(self) -> BaseException:
        error = self._original() or type(self.name, (Exception,), {"__module__": self.module})(
            self.message
        )
        if not self.traceback:
            return error
        error.__cause__ = WorkerTraceback(f"\n{self.traceback.rstrip()}")
        try:
            raise error  # Only one with a traceback becomes the cause of the caller's.
        except BaseException as raised:
            return raised
        finally:
            del error

    def _original(self) -> BaseException | None:
        if self.module in sys.modules:  # The server is not to import the model's libraries.
            with suppress(Exception):
                error: BaseException = pickle.loads(self.pickled)
                if str(error) == self.message:
                    return error
        return None
