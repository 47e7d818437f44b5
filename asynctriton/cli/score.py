"""Score every row of a table with a model.

OUTPUT gets the rows of INPUT in order, a column for each output of the model, and an `error`
column. Files are .csv, .tsv, .jsonl or .parquet. If the job stops, the same command resumes it.

  asynctriton score reviews.csv vectors.parquet --embedder Xenova/all-MiniLM-L6-v2
  asynctriton score houses.parquet prices.csv models/ --model price --column x=rooms,area

Exit status: 0 if all rows were scored, 3 if some failed, 1 if the job stopped, 130 after Ctrl-C.
"""

import argparse
import atexit
import codecs
import gc
import json
import signal
from pathlib import Path

from asynctriton.cli.models import ModelSources, add_model_arguments
from asynctriton.extras import needs_extra

SOME_ROWS_FAILED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", type=Path, help="the table to read")
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="the table to write")
    add_model_arguments(parser)

    add = parser.add_argument_group("requests").add_argument
    add("--model", metavar="NAME", help="the model to use, when several are loaded")
    add(
        "--column",
        metavar="INPUT=COLUMN[,COLUMN...]",
        type=_assignment,
        action="append",
        default=[],
        help="feed an input from this column, or from several as a vector "
        "(default: the column with the input's name)",
    )
    add(
        "--parameter",
        metavar="NAME=VALUE",
        type=_parameter,
        action="append",
        default=[],
        help="a parameter for every request, such as max_tokens=50",
    )
    add(
        "--batch-size",
        metavar="ROWS",
        type=_count,
        help="rows in a request (default: the model's max_batch_size). "
        "For a model without one, this says that its first axis is rows",
    )
    add(
        "--binary",
        metavar="OUTPUT",
        action="append",
        default=[],
        help="this output of the model is bytes and not text",
    )

    add = parser.add_argument_group("files").add_argument
    add("--overwrite", action="store_true", help="replace OUTPUT if it exists")
    add("--restart", action="store_true", help="discard the saved progress and start again")
    add("--encoding", type=_encoding, default="utf-8", help="of INPUT (default: utf-8)")
    add(
        "--delimiter",
        metavar="CHAR",
        type=_delimiter,
        help="between the cells of INPUT (default: as in its header)",
    )
    add("--decimal", metavar="MARK", choices=[".", ","], help="the decimal mark of INPUT: . or ,")

    add = parser.add_argument_group("Ray").add_argument
    add(
        "--ray",
        metavar="WORKERS",
        type=_count,
        help="score on this many Ray workers, in the running cluster (see RAY_ADDRESS)",
    )
    add("--ray-cpus", metavar="N", type=float, default=1, help="for each worker (default: 1)")
    add("--ray-gpus", metavar="N", type=float, default=0, help="for each worker (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    with needs_extra("score"):
        from asynctriton.scoring.engine import Engine, LocalEngine
        from asynctriton.scoring.job import Job, run_job
        from asynctriton.scoring.scorer import Options

    models = ModelSources.from_arguments(arguments)
    options = Options(
        model=arguments.model,
        columns=dict(arguments.column),
        parameters=dict(arguments.parameter),
        batch_size=arguments.batch_size,
        binary=arguments.binary,
        decimal=arguments.decimal,
    )
    job = Job(
        arguments.input,
        arguments.output,
        options,
        encoding=arguments.encoding,
        delimiter=arguments.delimiter,
        overwrite=arguments.overwrite,
        restart=arguments.restart,
    )
    engine: Engine = LocalEngine(models)
    if arguments.ray:
        with needs_extra("ray"):
            from asynctriton.scoring.cluster import RayEngine
        engine = RayEngine(models, arguments.ray, arguments.ray_cpus, arguments.ray_gpus)

    atexit.register(gc.freeze)  # Collecting at exit takes as long as a small job.
    # A scheduler's request to stop saves the progress, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = run_job(job, engine)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return SOME_ROWS_FAILED if failed else 0


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected a name, = and a value, got {text!r}")
    return name, value


def _parameter(text: str) -> tuple[str, object]:
    """Numbers, true, false and "quoted text" are read as in JSON. Anything else is text."""
    name, written = _assignment(text)
    try:
        value = json.loads(written)
    except ValueError:
        return name, written
    return name, value if isinstance(value, int | float | str) else written


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _delimiter(text: str) -> str:
    delimiter = "\t" if text == r"\t" else text
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character such as ; or \\t, got {text!r}")
    return delimiter


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from None
    return codecs.lookup(text).name
