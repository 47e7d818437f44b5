"""What Triton says of itself and its models, as typed objects. Times are in seconds."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple, Self

type Json = dict[str, Any]


@dataclass(frozen=True)
class _Report:
    _json: Json = field(repr=False, compare=False)

    def to_json(self) -> Json:
        """The form that Triton's HTTP endpoints give."""
        return copy.deepcopy(self._json)


@dataclass(frozen=True)
class ServerMetadata(_Report):
    name: str
    version: str
    """The core's release, such as "2.51.0"."""
    api_version: tuple[int, int]
    extensions: tuple[str, ...]

    @classmethod
    def from_json(cls, json: Json, api_version: tuple[int, int]) -> Self:
        return cls(json, json["name"], json["version"], api_version, tuple(json["extensions"]))


class TensorMetadata(NamedTuple):
    datatype: str
    """Triton's name for the type, such as "FP32"."""
    shape: tuple[int, ...]
    """It begins with -1 for the batch axis, if the model has one."""


@dataclass(frozen=True)
class ModelMetadata(_Report):
    name: str
    versions: tuple[int, ...]
    platform: str
    inputs: dict[str, TensorMetadata]
    outputs: dict[str, TensorMetadata]
    batches: bool
    """Whether the first axis of its tensors is a batch axis."""
    decoupled: bool
    """Whether a request gets any number of responses, and so needs `stream`."""

    @classmethod
    def from_json(cls, json: Json, *, batches: bool, decoupled: bool) -> Self:
        inputs, outputs = (
            {each["name"]: TensorMetadata(each["datatype"], tuple(each["shape"])) for each in role}
            for role in (json["inputs"], json["outputs"])
        )
        versions = tuple(map(int, json["versions"]))
        return cls(
            json, json["name"], versions, json["platform"], inputs, outputs, batches, decoupled
        )


@dataclass(frozen=True, eq=False)
class ModelConfig(Mapping[str, Any], _Report):
    """A model's config with its gaps filled in: a mapping, with every field of the JSON form."""

    name: str
    backend: str
    max_batch_size: int

    @classmethod
    def from_json(cls, json: Json) -> Self:
        return cls(json, json["name"], json["backend"] or json["platform"], json["max_batch_size"])

    def __getitem__(self, key: str) -> Any:
        return self._json[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._json)

    def __len__(self) -> int:
        return len(self._json)


class ModelState(StrEnum):
    UNKNOWN = "UNKNOWN"
    """Triton has not tried to load it."""
    LOADING = "LOADING"
    READY = "READY"
    UNLOADING = "UNLOADING"
    UNAVAILABLE = "UNAVAILABLE"

    def __repr__(self) -> str:
        return f"ModelState.{self.name}"


@dataclass(frozen=True)
class IndexEntry(_Report):
    name: str
    version: int | None
    state: ModelState
    reason: str
    """Why it is unavailable: "unloaded", or the error of its load."""

    @classmethod
    def from_json(cls, json: Json) -> Self:
        version = int(json["version"]) if "version" in json else None
        state = ModelState(json.get("state", "UNKNOWN"))
        return cls(json, json["name"], version, state, json.get("reason", ""))


@dataclass(frozen=True, repr=False)
class Timing:
    """How often something happened, and how long that took in all."""

    count: int
    seconds: float

    @property
    def mean(self) -> float:
        return self.seconds / self.count if self.count else 0.0

    def __repr__(self) -> str:
        return f"<{self.count} x {self.mean * 1e3:.3g} ms>"


def _timings(json: Json) -> dict[str, Timing]:
    return {
        name: Timing(value["count"], value["ns"] / 1e9)
        for name, value in json.items()
        if isinstance(value, dict)
    }


@dataclass(frozen=True, repr=False)
class ModelStatistics(_Report):
    """The totals of one version of a model, since it was loaded."""

    name: str
    version: int
    last_inference: datetime | None
    inference_count: int
    """Rows computed."""
    execution_count: int
    """Batches computed."""
    success: Timing
    fail: Timing
    queue: Timing
    compute_input: Timing
    compute_infer: Timing
    compute_output: Timing
    cache_hit: Timing
    cache_miss: Timing
    batches: dict[int, dict[str, Timing]]
    """The compute stages, by batch size."""
    responses: dict[int, dict[str, Timing]]
    """The stages of a stream's responses, by position, if the backend reports them."""
    memory: dict[tuple[str, int], int]
    """The model's bytes by kind of memory and device, if the backend reports them."""

    @classmethod
    def from_json(cls, json: Json) -> Self:
        milliseconds = json["last_inference"]
        timings = _timings(json["inference_stats"])
        return cls(
            json,
            json["name"],
            int(json["version"]),
            datetime.fromtimestamp(milliseconds / 1e3, UTC) if milliseconds else None,
            json["inference_count"],
            json["execution_count"],
            **{each.name: timings[each.name] for each in fields(cls) if each.type is Timing},
            batches={each["batch_size"]: _timings(each) for each in json["batch_stats"]},
            responses={int(key): _timings(each) for key, each in json["response_stats"].items()},
            memory={(each["type"], each["id"]): each["byte_size"] for each in json["memory_usage"]},
        )

    def __repr__(self) -> str:
        return (
            f"<ModelStatistics {self.name!r} version {self.version}: "
            f"{self.inference_count} rows in {self.execution_count} batches, "
            f"success={self.success}, fail={self.fail}, queue={self.queue}, "
            f"compute_infer={self.compute_infer}>"
        )
