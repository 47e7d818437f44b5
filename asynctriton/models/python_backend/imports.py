"""Gives each instance of a model its own copy of the modules in its folder, as a process would.

They are imported under a private package, and run with an `__import__` that looks there first.
That follows their code to any thread and any moment, and leaves `sys.path` alone.
"""

import builtins
import importlib
import itertools
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

_numbers = itertools.count(1)
_scopes: dict[str, Scope] = {}  # By the name of the private package.


class Scope:
    """The modules that one instance has imported from its model's folder."""

    def __init__(self, version_folder: Path, owner: Any) -> None:
        self.owner = owner
        self.folder = version_folder
        self.name = f"_triton_model_{next(_numbers)}"
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._is_own: dict[str, bool] = {}
        self._path = [str(version_folder), str(version_folder.parent)]
        package = sys.modules[self.name] = module_from_spec(ModuleSpec(self.name, None))
        package.__path__ = self._path
        _scopes[self.name] = self
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        self._forget_listings()  # A reload may bring new files.

    def run(self, file: Path) -> ModuleType:
        name = f"{self.name}.{file.stem}"
        spec = spec_from_file_location(name, file, loader=_SourceLoader(name, str(file)))
        assert spec and spec.loader
        module = sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.name}.{name}")

    def owns(self, name: str) -> bool:
        """Whether this top-level name is a module of the model's folder."""
        if name not in self._is_own:
            added = [entry for entry in map(str, sys.path) if self.contains(entry)]
            self._path += [entry for entry in dict.fromkeys(added) if entry not in self._path]
            spec = (
                None if name in sys.stdlib_module_names else PathFinder.find_spec(name, self._path)
            )
            if spec is None and name not in sys.modules:
                return False  # The model may yet add to sys.path, and try again.
            # A plain folder, such as `tokenizers/`, is more likely data than a package.
            self._is_own[name] = bool(spec and (spec.has_location or not _exists_outside(name)))
        return self._is_own[name]

    def contains(self, path: str) -> bool:
        return Path(path).is_relative_to(self.folder.parent)

    def close(self) -> None:
        del _scopes[self.name]
        for name, module in sys.modules.copy().items():
            if name.partition(".")[0] == self.name or (
                type(module) is _StandIn and vars(module)["__loader__"].scope is self
            ):
                del sys.modules[name]
        self._forget_listings()

    def _forget_listings(self) -> None:
        # Not `importlib.invalidate_caches`, which fails when two threads call it at once.
        for path in filter(self.contains, sys.path_importer_cache.copy()):
            sys.path_importer_cache.pop(path, None)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        # Native code, such as pickle's, passes an empty list and then reads sys.modules.
        if level or fromlist == [] or not self.owns(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]


def calling_scope() -> Scope | None:
    """The scope of the nearest model code on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if scope := _scopes.get(str(frame.f_globals.get("__name__")).partition(".")[0]):
            return scope
        frame = frame.f_back
    return None


def newest_scope() -> Scope | None:
    return next(reversed(_scopes.copy().values()), None)


def _exists_outside(name: str) -> bool:
    """Whether the program has a module of this name that is no model's."""
    scopes = list(_scopes.values())
    path = [each for each in map(str, sys.path) if not any(s.contains(each) for s in scopes)]
    return any(
        finder.find_spec(name, path if finder is PathFinder else None)
        for finder in sys.meta_path
        if finder is not _Finder
    )


class _SourceLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _scopes[self.name.partition(".")[0]].builtins
        super().exec_module(module)

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode can miss a quick edit, and writing it would change the repository.
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in _scopes:
            spec = PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _SourceLoader(name, spec.loader.path)
            return spec
        if (path is not None and type(sys.modules.get(top)) is not _StandIn) or not _scopes:
            return None
        scope = calling_scope()
        if scope and scope.owns(top) and not _exists_outside(top):
            return ModuleSpec(name, _StandInLoader(scope))
        return None


class _StandInLoader(Loader):
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self.scope.module(spec.name)
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _StandIn(ModuleType):
    """What pickle and `import_module` find under a helper's plain name: the caller's own copy."""

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._target(), attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute.startswith("__") or type(value) is _StandIn:  # The import system's own.
            super().__setattr__(attribute, value)
        else:
            setattr(self._target(), attribute, value)

    def _target(self) -> ModuleType:
        scope = calling_scope()
        if not (scope and scope.owns(self.__name__.partition(".")[0])):
            scope = vars(self)["__loader__"].scope
        assert scope
        return scope.module(self.__name__)
