"""The reader and the writer for a file's extension. Each is imported only when it is used."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from asynctriton.errors import InvalidArgumentError
from asynctriton.scoring.sources import Source
from asynctriton.scoring.writers import Writer

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}


def format_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in _FORMATS:
        raise InvalidArgumentError(f"{path} must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[suffix]


def open_source(
    path: Path, encoding: str, delimiter: str | None, suits: Callable[[list[str]], bool]
) -> Source:
    """`suits` says whether a row of names can be the header."""
    match format_of(path):
        case "parquet":
            from asynctriton.scoring.sources.parquet import ParquetSource

            return ParquetSource(path)
        case "jsonl":
            from asynctriton.scoring.sources.jsonlines import JsonLinesSource

            return JsonLinesSource(path, encoding)
        case kind:
            from asynctriton.scoring.sources.delimited import DelimitedSource

            delimiters = delimiter or (",;\t|" if kind == "csv" else "\t,;|")
            return DelimitedSource(path, encoding, delimiters, suits)


def open_writer(path: Path, schema: pa.Schema) -> Writer:
    kind = format_of(path)
    repeated = [name for name, count in Counter(schema.names).items() if count > 1]
    if repeated and kind in ("parquet", "jsonl"):
        raise InvalidArgumentError(
            f"several columns are called {repeated[0]!r}, which {path} can't hold. "
            "Rename them, or write CSV"
        )
    if kind == "parquet":
        from asynctriton.scoring.writers.parquet import ParquetWriter

        return ParquetWriter(schema)
    from asynctriton.scoring.writers.text import DelimitedWriter, JsonLinesWriter

    if kind == "jsonl":
        return JsonLinesWriter()
    return DelimitedWriter(schema.names, "," if kind == "csv" else "\t")
