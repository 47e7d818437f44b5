"""The arguments that say which models to load, shared by `serve` and `score`."""

import argparse
import os
import sys
import traceback
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from asynctriton import Ensemble, Model, Server
from asynctriton.errors import InvalidArgumentError, NotFoundError, suggest

_TEXT_MODELS = {"embedder": "an embedding", "generator": "a language"}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("models").add_argument
    add(
        "sources",
        metavar="FOLDER|MODULE:NAME",
        nargs="*",
        help="a Triton model repository, or a @model such as app:classify or src/app.py:classify",
    )
    for kind, purpose in _TEXT_MODELS.items():
        add(
            f"--{kind}",
            metavar="SOURCE",
            action="append",
            default=[],
            help=f"{purpose} model: a Hugging Face id or a folder, named as SOURCE ends",
        )
    add("--backend-directory", metavar="FOLDER", type=Path, help="where native backends are")


@dataclass(frozen=True)
class ModelSources:
    """Where the models come from. It loads nothing until asked, so it can go to another process."""

    folders: tuple[Path, ...]
    references: tuple[Reference, ...]
    texts: tuple[tuple[str, str | Path], ...]
    """Pairs of a function of `asynctriton.text` and its hub id or folder."""
    backend_directory: Path | None

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        sources = [_folder_or_name(source) for source in arguments.sources]
        texts = [(kind, source) for kind in _TEXT_MODELS for source in getattr(arguments, kind)]
        if not (sources or texts):
            raise InvalidArgumentError(
                "no model was given: name a FOLDER or MODULE:NAME, or use --embedder or --generator"
            )
        return cls(
            tuple(source for source in sources if isinstance(source, Path)),
            tuple(Reference.parse(source) for source in sources if isinstance(source, str)),
            tuple((kind, _folder_or_name(source)) for kind, source in texts),
            arguments.backend_directory and arguments.backend_directory.absolute(),
        )

    def server(self, **options: Any) -> Server:
        """A server with these models, not yet started. `options` go to `Server`."""
        models = [reference.load() for reference in self.references]
        if not sys.stderr.isatty():  # The hub's client would draw its bars into the log.
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        for kind, source in self.texts:
            models.append(getattr(import_module("asynctriton.text"), kind)(source))
        return Server(
            self.folders, models=models, backend_directory=self.backend_directory, **options
        )

    def origins(self) -> list[Path | str]:
        """For each source, its file or folder, or the hub's commit. Call `server` first."""
        origins: list[Path | str] = [*self.folders]
        for reference in self.references:
            file = getattr(sys.modules[reference.module], "__file__", None)
            origins.append(Path(file) if file else reference.module)
        for _, source in self.texts:
            origins.append(source if isinstance(source, Path) else _hub_commit(source))
        return origins


@dataclass(frozen=True)
class Reference:
    """MODULE:NAME. It is imported by name, so that its model pickles and workers can find it."""

    folder: Path
    module: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        module, _, name = text.rpartition(":")
        if not (module and name):
            raise NotFoundError(f"{text!r} is neither a folder nor MODULE:NAME")
        if module.endswith(".py") or os.sep in module:
            return cls(Path(module).absolute().parent, Path(module).stem, name)
        return cls(Path.cwd(), module, name)

    def load(self) -> Model | Ensemble:
        if str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        try:
            members = vars(import_module(self.module))
        except Exception as cause:
            error = InvalidArgumentError(f"can't import {self.module!r}: {cause!r}")
            frames = traceback.extract_tb(cause.__traceback__)[1:]
            if own := [frame for frame in frames if "importlib" not in frame.filename]:
                error.add_note("".join(traceback.format_list(own)).rstrip())
            raise error from cause
        models = {key: it for key, it in members.items() if isinstance(it, Model | Ensemble)}
        if self.name not in models:
            raise NotFoundError(
                f"{self.module!r} has no @model {self.name!r}; {suggest(self.name, models)}"
            )
        return models[self.name]


def _folder_or_name(source: str) -> Path | str:
    return Path(source).absolute() if source and Path(source).is_dir() else source


def _hub_commit(source: str) -> str:
    file = import_module("huggingface_hub").try_to_load_from_cache(source, "tokenizer.json")
    return f"{source}@{Path(file).parent.name}" if isinstance(file, str) else source
