"""Optional dependencies, and the error that names the extra which brings one."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional part: `with needs_extra("score"): import pyarrow`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with asynctriton's {extra!r} extra: "
            f'in a clone, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
