"""Which columns feed which inputs, and what the new columns are called."""

import unicodedata
from collections.abc import Mapping, Sequence

from asynctriton import Spec
from asynctriton.errors import InvalidArgumentError, shorten, suggest

type Choices = Mapping[str, str | Sequence[str]]
"""For some inputs, the column to read, or several: in a list, or with commas between them."""


def match_columns(
    inputs: Mapping[str, Spec], choices: Choices, names: Sequence[str]
) -> dict[str, list[int]]:
    """The positions of the columns for each input. An optional input may have none."""
    for name in choices.keys() - inputs.keys():
        raise InvalidArgumentError(f"the model has no input {name!r}; {suggest(name, inputs)}")
    matched = {}
    for name, spec in inputs.items():
        wanted = choices.get(name, [name])
        if isinstance(wanted, str):
            wanted = [wanted] if _positions(wanted, names) else wanted.split(",")
        found = [_positions(column, names) for column in wanted]
        if spec.optional and name not in choices and found == [[]]:
            continue
        for column, positions in zip(wanted, found, strict=True):
            if len(positions) != 1:
                problem = "several columns are" if positions else "no column is"
                raise _mismatch(f"{problem} called {column!r}, for the input {name!r}", name, names)
        matched[name] = [positions[0] for positions in found]
    if not matched:
        problem = f"no column is called like an input of the model ({', '.join(map(repr, inputs))})"
        raise _mismatch(problem, next(iter(inputs), "INPUT"), names)
    return matched


def new_names(wanted: Sequence[str], model: str, existing: Sequence[str]) -> list[str]:
    """A name that is taken gets the model's name in front, so no column is replaced."""
    taken = set(map(_folded, existing))
    names = []
    for name in wanted:
        while _folded(name) in taken:
            name = f"{model}_{name}"
        taken.add(_folded(name))
        names.append(name)
    return names


def _positions(wanted: str, names: Sequence[str]) -> list[int]:
    if exact := [index for index, name in enumerate(names) if name == wanted]:
        return exact
    folded = _folded(wanted)
    return [index for index, name in enumerate(names) if _folded(name) == folded]


def _folded(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def _mismatch(problem: str, name: str, names: Sequence[str]) -> InvalidArgumentError:
    listed = ", ".join(map(shorten, names[:50])) + ", ..." * (len(names) > 50)
    return InvalidArgumentError(
        f"{problem}. Columns found: {listed}. Choose with --column {name}=COLUMN"
    )
