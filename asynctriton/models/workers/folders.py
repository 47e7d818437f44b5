"""A `model.py` folder whose config asks for processes. The server never imports its code."""

from typing import Any

from ..loading import Executor, LoadedModel
from .executor import WorkerExecutor, load_in_worker
from .worker import Kind, Worker


class LoadedInWorkers(LoadedModel):
    check_outputs = False
    _spare: Worker | None = None  # Started to complete the config.

    def complete(self) -> dict[str, Any] | None:
        self._spare = load_in_worker(self, Kind.MODEL_PY)
        completed: dict[str, Any] | None = self._spare.request("complete")
        return completed

    def start_instance(self, name: str, kind: str, device: int) -> Executor:
        spare = vars(self).pop("_spare", None)
        return WorkerExecutor(self, Kind.MODEL_PY, (name, kind, device), loaded_worker=spare)

    def close(self) -> None:
        try:
            if spare := vars(self).pop("_spare", None):
                spare.stop()
        finally:
            super().close()
