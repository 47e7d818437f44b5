"""The folders that Triton reads models from: the user's, and one of ours. Every method blocks."""

import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Buffer, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import c_uint32, c_void_p
from pathlib import Path

from .core.library import Library
from .errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, check_type, shorten
from .models.definition import check_model_name

type Files = Mapping[str, Buffer | str]

_DEEPEST = 32
_FILE_CLOCK_TICK = 0.02


def is_hidden(name: str) -> bool:
    """What tools leave in a repository is neither a model nor a change to one."""
    return name.startswith(".") or name == "__pycache__"


def existing_folder(folder: Path) -> Path:
    if not folder.is_dir():
        raise NotFoundError(f"there is no folder {str(folder)!r}")
    return folder


class Folders:
    def __init__(
        self, library: Library, server: c_void_p, repositories: Iterable[Path], own: Path
    ) -> None:
        self._library = library
        self._server = server
        self._own = own  # Holds a link for each model made in code or given as files.
        # For each repository, the names of the models that aren't named after their folders.
        self._renamed: dict[Path, Mapping[str, str]] = {folder: {} for folder in repositories}
        self._lock = threading.Lock()  # The core's index reads its list of folders unguarded.

    def index(self) -> list[dict[str, str]]:
        with self._lock:
            entries = self._library.json("ServerModelIndex", self._server, c_uint32(0))
        return [entry for entry in entries if not is_hidden(entry["name"])]

    def models(self) -> dict[str, list[Path]]:
        """The folders of the models in the user's repositories, by name."""
        found = defaultdict(list)
        for repository, renamed in self._renamed.copy().items():
            for folder in _subfolders(repository):
                found[renamed.get(folder.name, folder.name)].append(folder)
        return dict(found)

    def register(self, repository: Path, renamed: Mapping[str, str]) -> list[str]:
        check_type("names", renamed, Mapping, "a mapping of folders to names")
        inside = [folder.name for folder in _subfolders(existing_folder(repository))]
        for folder, name in renamed.items():
            check_model_name(name)
            if folder not in inside:
                raise NotFoundError(f"{str(repository)!r} has no folder {shorten(folder)}")
        names = [renamed.get(folder, folder) for folder in inside]
        with self._lock:
            if repository in self._renamed:
                raise AlreadyExistsError(f"{str(repository)!r} is already a repository")
            self._check_unique(names)
            with self._library.parameters(renamed.items()) as mapping:
                self._library.call(
                    "ServerRegisterModelRepository", self._server, repository, *mapping
                )
            self._renamed[repository] = dict(renamed)
        return names

    def _check_unique(self, names: list[str]) -> None:
        """Triton would stop reporting the model that had the name first."""
        taken = {link.name for link in self._own.iterdir()} | self.models().keys()
        for name in names:
            if name in taken:
                raise AlreadyExistsError(
                    f"there is already a model {name!r}: give its folder another name in `names`"
                )
            taken.add(name)

    def models_in(self, repository: Path) -> list[str]:
        if repository not in self._renamed:
            raise NotFoundError(f"{str(repository)!r} is not one of the server's repositories")
        renamed = self._renamed[repository]
        return [renamed.get(folder.name, folder.name) for folder in _subfolders(repository)]

    def unregister(self, repository: Path) -> None:
        with self._lock:
            self._library.call("ServerUnregisterModelRepository", self._server, repository)
            del self._renamed[repository]

    def has(self, name: str) -> bool:
        """Whether one of the user's repositories has that model."""
        return any(
            name in renamed.values() or (name not in renamed and (repository / name).is_dir())
            for repository, renamed in self._renamed.copy().items()
        )

    def mark_as_changed(self, name: str) -> bool:
        """Makes Triton reload a model's folder, by a new ctime alone. False if it is read-only."""
        time.sleep(_FILE_CLOCK_TICK)  # Triton may have dated the loaded model by a finer clock.
        try:
            for version in (each for top in self.models()[name] for each in _subfolders(top)):
                status = version.stat()
                os.utime(version, ns=(status.st_atime_ns, status.st_mtime_ns))
        except OSError, KeyError:
            return False
        return True

    def is_own(self, name: str) -> bool:
        return (self._own / name).is_symlink()

    @contextmanager
    def installing(self, name: str, files: Files, *, needs_config: bool) -> Iterator[None]:
        """Gives the model a new folder of ours, and the former one back if the block fails."""
        link = self._own / name
        former = link.readlink() if self.is_own(name) else None
        folder = Path(tempfile.mkdtemp(dir=self._own.parent))
        try:
            _write(folder, files)
            if needs_config:  # Triton dates an overriding config by this entry.
                (folder / "config.pbtxt").touch()
            _point(link, folder)
            yield
        except BaseException:
            _point(link, former)
            shutil.rmtree(folder, ignore_errors=True)
            raise
        if former:
            shutil.rmtree(former, ignore_errors=True)

    def uninstall(self, name: str) -> None:
        folder = (self._own / name).readlink()
        _point(self._own / name, None)
        shutil.rmtree(folder, ignore_errors=True)


def _subfolders(repository: Path) -> list[Path]:
    return sorted(folder for folder in repository.glob("*/") if not is_hidden(folder.name))


def _point(link: Path, target: Path | None) -> None:
    if target is None:
        link.unlink(missing_ok=True)
    else:
        (new := target.with_suffix(".link")).symlink_to(target)
        new.replace(link)


def _write(folder: Path, files: Files) -> None:
    check_type("files", files, Mapping, "a mapping of paths to bytes")
    for name, content in files.items():
        path = folder.joinpath(*_parts(name))
        try:
            data = content.encode() if isinstance(content, str) else memoryview(content)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except (OSError, TypeError, ValueError, BufferError) as error:
            reason = getattr(error, "strerror", error)
            raise InvalidArgumentError(f"files: can't write {shorten(name)}: {reason}") from None
    if not any(each.name.isdecimal() for each in _subfolders(folder)):
        with suppress(FileExistsError):
            (folder / "1").mkdir()
    # Triton reloads what is newer, and the file system's own clock is too coarse for that.
    now = time.time_ns()
    for path in folder.iterdir():
        os.utime(path, ns=(now, now))


def _parts(name: object) -> list[str]:
    parts = name.split("/") if isinstance(name, str) else [""]
    if len(parts) > _DEEPEST or not {"", ".", ".."}.isdisjoint(parts):
        raise InvalidArgumentError(
            "files: expected a path inside the model's folder, such as '1/model.onnx', "
            f"at most {_DEEPEST} deep, got {shorten(name)}"
        )
    return parts
