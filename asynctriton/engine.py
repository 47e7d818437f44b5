"""The life of a Triton server, on one thread of its own: start, upkeep and shutdown."""

import atexit
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from ctypes import c_uint, c_void_p
from pathlib import Path

from . import _native
from .cache import cache_settings
from .core.library import CONTAINER, open_library
from .core.log import logger, process_log
from .core.settings import Call, check_release, triton_settings
from .errors import AlreadyExistsError, InternalError, UnavailableError, UnsupportedError
from .folders import Folders, existing_folder
from .models.host import Host
from .models.loading import BACKENDS, Loader
from .options import Options
from .reports import ServerMetadata
from .repository import GRACE, Repository
from .sequence import end_abandoned_sequences, end_sequences
from .threads import poll

CLOSED = "the server is closed"
_FORKED = (
    "Triton's threads don't survive a fork: start the server in the child, with none live in the "
    "parent, or use multiprocessing's spawn method"
)
_UPKEEP_SECONDS = 0.25
_IDLE_MEMORY_SECONDS = 5.0

_registry = threading.Lock()
_live: Engine | None = None
_running: set[Engine] = set()  # Also those that closed while a model's own code was stuck.
_stopped_servers: list[c_void_p] = []
_inherited = False
_buffer_threads = 0  # The core starts them once for the process.


class Engine:
    repository: Repository
    server: c_void_p

    def __init__(
        self,
        dispatcher: _native.Dispatcher,
        repositories: Sequence[Path],
        backend_directory: Path | None,
        options: Options,
    ) -> None:
        global _live
        if _inherited:
            raise UnavailableError(_FORKED)
        self.dispatcher = dispatcher
        self.options = options
        self.log = process_log(os.getpid())
        self.started, self.drained, self.stopped = _pending(), _pending(), _pending()
        self.deadline = float("inf")
        self.is_forked = False
        self._repositories = repositories
        self._backend_directory = backend_directory
        self.closing = threading.Event()
        self._users: set[object] = set()  # Calls into the core that must return before it stops.
        with _registry:
            if _live:
                raise AlreadyExistsError(
                    "another server is live in this process, and Triton allows one: "
                    "close it first, or load every model into it"
                )
            _live = self
            _running.add(self)
        threading.Thread(target=self._run, name="asynctriton", daemon=True).start()

    def use[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Calls a blocking function that needs the core, which won't stop until it returns."""
        token = object()
        self._users.add(token)
        try:
            self.dispatcher.check_open()
            return function(*arguments)
        finally:
            self._users.discard(token)

    def metadata(self) -> ServerMetadata:
        json = self.library.json("ServerMetadata", self.server)
        return ServerMetadata.from_json(json, self.library.api_version)

    def close(self, timeout: float) -> None:
        """Begins the shutdown, or brings its deadline forward."""
        self.deadline = min(self.deadline, time.monotonic() + timeout)
        if not self.closing.is_set():
            self.closing.set()
            self.dispatcher.refuse(CLOSED, draining=True)

    def step_aside(self) -> None:
        """Lets another server start, even if a stuck model keeps this one from stopping."""
        global _live
        if _live is self:  # No lock: the garbage collector may call this while it is held.
            _live = None

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                self._start(stack)
                self.started.set_result(None)
                self._keep_up()
                self._shut_down()
        except BaseException as error:
            (self.stopped if self.started.done() else self.started).set_exception(error)
        finally:
            self.dispatcher.refuse(CLOSED)
            self._finish()
            for future in self.drained, self.stopped:
                if not future.done():
                    future.set_result(None)

    def _start(self, stack: ExitStack) -> None:
        for folder in filter(None, [*self._repositories, self._backend_directory]):
            existing_folder(folder)
        self.library = library = open_library(self.options.library)
        scratch = Path(tempfile.mkdtemp(prefix="asynctriton-"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        self.scratch = scratch
        (scratch / "models").mkdir()
        ours = _link_backends(scratch / "backends", self._backend_directory)

        if self.options.log_level is not None:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(self.options.log_level)
        self._create_server(
            ("SetLogFile", self.log.path),
            ("SetBackendDirectory", scratch / "backends"),
            ("SetModelRepositoryPath", scratch / "models"),
            *(("SetModelRepositoryPath", folder) for folder in self._repositories),
            ("SetExitTimeout", c_uint(0)),
            *cache_settings(scratch / "caches", self.options),
            *triton_settings(self.options),
        )

        self._host = host = Host(self.dispatcher, self)
        stack.callback(host.close)
        loader = Loader(host, ours)
        _native.set_loader(loader.load)
        options = self.options
        _native.reset_pool(
            options.host_cache, options.host_limit, options.pinned_limit, options.gpu_limit
        )
        self.dispatcher.default_device = None if options.device == "cpu" else options.device
        self.repository = Repository(
            library,
            self.server,
            self.log,
            self.dispatcher,
            loader,
            self.options,
            Folders(library, self.server, self._repositories, scratch / "models"),
        )
        self.dispatcher.open(
            self.server.value or 0, self.options.stream_buffer, self.options.tracing
        )

    def _create_server(self, *settings: Call) -> None:
        global _buffer_threads
        library = self.library
        self.log.follow_level(library)
        threads = self.options.buffer_threads
        with library.server_options() as options, _registry:
            for name, *arguments in settings:
                library.call(f"ServerOptions{name}", options, *arguments)
            if threads != _buffer_threads:
                library.call("ServerOptionsSetBufferManagerThreadCount", options, c_uint(threads))
            _delete_stopped_servers()
            self.server = library.create("ServerNew", options)
            _buffer_threads = threads or _buffer_threads
        try:
            check_release(self.options, self.metadata().version)
        except UnsupportedError:
            _stopped_servers.append(self.server)
            raise
        self.log.forward()

    def _keep_up(self) -> None:
        next_trim = time.monotonic() + _IDLE_MEMORY_SECONDS
        while not self.closing.wait(_UPKEEP_SECONDS):
            self.log.follow_level(self.library)
            self.log.forward()
            self.dispatcher.sweep()
            end_abandoned_sequences(self._host, self.options.sequence_timeout)
            if time.monotonic() >= next_trim:
                next_trim = time.monotonic() + _IDLE_MEMORY_SECONDS
                _native.trim_pool(1)

    def _shut_down(self) -> None:
        reason = "the server closed before the request finished"
        self.dispatcher.refuse(CLOSED, draining=True)
        poll(self.dispatcher.is_idle, lambda: self.deadline)
        self.dispatcher.fail_calls(reason)
        end_sequences(self._host)
        self.dispatcher.refuse(CLOSED)
        self.dispatcher.fail_calls(reason)
        self.drained.set_result(None)
        poll(lambda: not self._users, lambda: float("inf"))
        self.repository.unload_all(reason)
        try:
            self.library.call("ServerStop", self.server)
        except InternalError:
            # Every model is freed, but Triton still has the record of one. A failed reload's stays
            # for good, and any other goes when the thread that freed the model ends.
            time.sleep(GRACE / 10)
        poll(self.dispatcher.close, lambda: float("inf"))
        _stopped_servers.append(self.server)

    def _finish(self) -> None:
        self.step_aside()
        with _registry:
            _running.discard(self)
            # Deleting a server also destroys the core's process-wide memory managers.
            if not _running:
                _delete_stopped_servers()
                _native.set_loader(None)
            if not _live:
                _native.reset_pool(0)
        self.log.forward()


def _pending() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # So that no waiter can cancel it.
    return future


def _delete_stopped_servers() -> None:
    while _stopped_servers:
        open_library().call("ServerDelete", _stopped_servers.pop())


def _link_backends(folder: Path, users_backends: Path | None) -> set[str]:
    """The core takes one directory. Ours serves each name that no installed backend has."""
    folder.mkdir()
    for source in filter(None, [users_backends, CONTAINER / "backends"]):
        for backend in source.glob("*/"):
            with suppress(FileExistsError):
                (folder / backend.name).symlink_to(backend)
    ours = {name for name in BACKENDS if not (folder / name).exists()}
    for name in ours:
        (folder / name).mkdir()
        (folder / name / f"libtriton_{name}.so").symlink_to(_native.__file__)
        (folder / name / "batchstrategy.so").symlink_to(_native.__file__)
    return ours


@atexit.register
def _close_at_exit() -> None:
    """Model threads must be gone before the interpreter is."""
    engines = list(_running)
    for engine in engines:
        engine.close(0)
    wait([engine.stopped for engine in engines], timeout=4 * GRACE)
    for engine in engines:
        if hasattr(engine, "scratch"):
            shutil.rmtree(engine.scratch, ignore_errors=True)


def _disown_after_fork() -> None:
    global _inherited
    _inherited |= bool(_running)
    for engine in _running:
        engine.is_forked = True
        engine.dispatcher.refuse(_FORKED, forked=True)
    _running.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
