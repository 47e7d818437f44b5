"""A KServe request's parameters: the protocol's own become keywords, the rest go to the model."""

from typing import Annotated, Any

import msgspec

from asynctriton import SequenceStep
from asynctriton.errors import shorten

from .errors import HttpError

MAX_PARAMETERS = 1024

type Value = str | bool | int | float
type Parameters = Annotated[dict[str, Value], msgspec.Meta(max_length=MAX_PARAMETERS)]
type Count = Annotated[int, msgspec.Meta(ge=0)]


class _Reserved(msgspec.Struct):
    sequence_id: Count | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    priority: Count = 0
    timeout: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    """In microseconds."""
    binary_data_output: bool = False


def to_keywords(parameters: Parameters) -> dict[str, Any]:
    """The keywords for `Server.infer`."""
    try:
        reserved = msgspec.convert(parameters, _Reserved)
    except msgspec.ValidationError as error:
        raise HttpError(400, f"a parameter is invalid: {error}") from None
    keywords: dict[str, Any] = {}
    for name, value in parameters.items():
        if name.startswith("triton_"):
            raise HttpError(400, f"parameter {shorten(name)}: the prefix triton_ is reserved")
        if name not in _Reserved.__struct_fields__:
            keywords.setdefault("parameters", {})[name] = value
    if reserved.sequence_id:
        keywords["sequence"] = SequenceStep(
            reserved.sequence_id, start=reserved.sequence_start, end=reserved.sequence_end
        )
    if reserved.priority:
        keywords["priority"] = reserved.priority
    if reserved.timeout:
        keywords["timeout"] = reserved.timeout / 1e6
    return keywords
