"""One version of a `backend: "python"` folder."""

import json
import sys
from pathlib import Path
from typing import Any

from ..._native import Responder
from ...errors import InvalidArgumentError, NotFoundError, shorten
from ..loading import Executor, LoadedModel, Loader
from . import utils
from .config import ModelConfig
from .imports import Scope
from .instance import Instance

sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils


def load(
    loader: Loader, name: str, version: int, folder: Path, config: dict[str, Any]
) -> LoadedModel:
    if "EXECUTION_ENV_PATH" in config["parameters"] and loader.host.engine:
        utils.logger.warning(
            "model %r runs in this Python environment: EXECUTION_ENV_PATH is ignored", name
        )
    processes = config["parameters"].get("processes", {}).get("string_value", "")
    if processes.lower() == "true" and loader.host.engine:
        from ..workers.folders import LoadedInWorkers  # Few programs need its imports.

        return LoadedInWorkers(loader, name, version, folder, config)
    return LoadedPython(loader, name, version, folder, config)


class LoadedPython(LoadedModel):
    check_outputs = False
    _spare: tuple[Scope, Any] | None = None  # Imported to complete the config.

    @property
    def version_folder(self) -> Path:
        return self.folder / str(self.version)

    def complete(self) -> dict[str, Any] | None:
        _, kind = self._spare = self._import()
        if not hasattr(kind, "auto_complete_config"):
            return None
        completed = kind.auto_complete_config(ModelConfig(json.dumps(self.config)))
        if not isinstance(completed, ModelConfig):
            raise InvalidArgumentError(
                f"expected auto_complete_config to return its config, got {shorten(completed)}"
            )
        return completed.as_dict()

    def start_instance(self, name: str, kind: str, device: int) -> Executor:
        arguments = {
            "model_config": json.dumps(self.config),
            "model_instance_kind": kind,
            "model_instance_name": name,
            "model_instance_device_id": str(device),
            "model_repository": str(self.folder),
            "model_version": str(self.version),
            "model_name": self.name,
        }
        scope, model_class = vars(self).pop("_spare", None) or self._import()
        return Instance(scope, model_class, Responder(self.config), arguments)

    def close(self) -> None:
        if spare := vars(self).pop("_spare", None):
            spare[0].close()
        super().close()

    def _import(self) -> tuple[Scope, Any]:
        file = self.version_folder / (self.config["default_model_filename"] or "model.py")
        if not file.is_file():
            raise NotFoundError(f"there is no file {str(file)!r}")
        scope = Scope(self.version_folder, self)
        try:
            kind = getattr(scope.run(file), "TritonPythonModel", None)
            if not hasattr(kind, "execute"):
                raise InvalidArgumentError(
                    f"{str(file)!r} has no class TritonPythonModel with an execute method"
                )
        except BaseException:
            scope.close()
            raise
        return scope, kind
