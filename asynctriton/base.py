"""What each group of `Server`'s methods builds on."""

from collections.abc import Callable

from . import _native
from .engine import Engine
from .errors import check_number
from .options import Options
from .threads import in_thread


class ServerBase:
    options: Options
    _dispatcher: _native.Dispatcher
    _engine: Engine | None = None

    def _started(self) -> Engine:
        self._dispatcher.check_open()
        assert self._engine
        return self._engine

    async def _use[T](self, function: Callable[..., T], *arguments: object) -> T:
        return await in_thread(self._started().use, function, *arguments)

    def _timeout(self, timeout: float | None) -> float:
        if timeout is None:
            return self.options.close_timeout
        check_number("timeout", timeout, whole=False)
        return timeout
