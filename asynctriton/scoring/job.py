"""One run of `asynctriton score`, from the first checks to the summary."""

import sys
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from asynctriton.errors import InvalidArgumentError, NotFoundError, shorten
from asynctriton.scoring.arrays import is_text
from asynctriton.scoring.checkpoint import Journal, stamp
from asynctriton.scoring.columns import match_columns
from asynctriton.scoring.engine import Engine, Scored
from asynctriton.scoring.fingerprint import digest
from asynctriton.scoring.formats import format_of, open_source, open_writer
from asynctriton.scoring.numbers import decimal_mark
from asynctriton.scoring.progress import Progress
from asynctriton.scoring.scorer import Options, RowModel, Scorer
from asynctriton.scoring.sources import Source
from asynctriton.scoring.writers import Writer


@dataclass(frozen=True)
class Job:
    input: Path
    output: Path
    options: Options
    encoding: str = "utf-8"
    delimiter: str | None = None
    overwrite: bool = False
    restart: bool = False


def run_job(job: Job, engine: Engine) -> int:
    """Scores the table, with progress on standard error, and gives the number of failed rows."""
    _check_paths(job)
    input_stamp = stamp(job.input)
    journal = Journal(job.output.resolve(), overwrite=job.overwrite, restart=job.restart)
    with closing(engine), journal:
        model, prints = engine.start(job.options)
        source, scorer = _plan(job, model)
        schema = pa.schema([*source.schema, *scorer.schema], source.schema.metadata)
        writer = open_writer(job.output, schema)
        prints["the input"] = digest(job.input)
        prints["the options"] = repr((job.encoding, job.delimiter, job.options))
        journal.begin(prints, writer.header)

        if resumed_at := journal.state.rows:
            _say(f"Resuming after row {resumed_at:,}.")
        with Progress(sys.stderr, resumed_at) as progress, closing(writer):
            if not journal.published:
                with closing(engine.score(scorer, source, resumed_at)) as scored:
                    _write(scored, writer, journal, progress)
                if stamp(job.input) != input_stamp:
                    raise InvalidArgumentError(f"{job.input} changed while it was being read")
                journal.save()
                journal.publish(writer.finish(journal.rows_file))

        state = journal.state
        for note in source.notes:
            _say(note)
        _say(
            f"Wrote {state.rows:,} rows to {job.output} in {progress.seconds:,.1f} s "
            f"({progress.rate(state.rows)}): {state.rows - state.failed:,} scored, "
            f"{state.failed:,} failed."
        )
        if state.failed:
            _say(f"The column {scorer.schema.names[-1]!r} says why. First, {state.first_failure}")
        return state.failed


def _check_paths(job: Job) -> None:
    format_of(job.input)
    format_of(job.output)
    if not job.input.is_file():
        raise NotFoundError(f"{job.input} is not a file")
    if not job.output.resolve().parent.is_dir():
        raise NotFoundError(f"there is no folder {job.output.parent}")
    if job.output.exists() and not job.output.is_file():
        raise InvalidArgumentError(f"{job.output} is not a file")
    if job.output.exists() and job.output.samefile(job.input):
        raise InvalidArgumentError(f"{job.output} is the input; choose another OUTPUT")


def _plan(job: Job, model: RowModel) -> tuple[Source, Scorer]:
    options = job.options

    def suits(names: list[str]) -> bool:
        try:
            match_columns(model.inputs, options.columns, names)
        except InvalidArgumentError:
            return False
        return True

    source = open_source(job.input.absolute(), job.encoding, job.delimiter, suits)
    matched = match_columns(model.inputs, options.columns, source.schema.names)
    if options.decimal is None:
        numeric = [
            at for name in matched if not is_text(model.inputs[name]) for at in matched[name]
        ]
        options = replace(options, decimal=_decimal_mark(source, numeric))
    scorer = Scorer(model, source.schema, options)
    for wanted, name in zip([*model.outputs, "error"], scorer.schema.names, strict=True):
        if name != wanted:
            _say(f"The input has a column {wanted!r}, so the new one is called {name!r}.")
    return source, scorer


def _decimal_mark(source: Source, numeric: list[int]) -> str | None:
    """Where commas separate the cells they are no decimal mark. With semicolons they often are."""
    if source.delimiter in (None, ",") or not numeric:
        return "."
    default = None if source.delimiter == ";" else "."
    first = next(source.chunks(), None)
    return decimal_mark(first.table.select(numeric).columns, default) if first else default


def _write(scored: Scored, writer: Writer, journal: Journal, progress: Progress) -> None:
    for chunk, scores in scored:
        reasons, first = scores.columns[-1], ""
        failed = len(reasons) - reasons.null_count
        if failed and not journal.state.failed:
            row, reason = next(
                pair for pair in enumerate(reasons.to_pylist()) if pair[1] is not None
            )
            first = f"row {journal.state.rows + row + 1:,}: {shorten(reason, 300)}"
        journal.append(writer.encode(chunk, scores), len(chunk), failed, first)
        writer.follow(journal.rows_file, journal.state.size)
        progress.update(journal.state.rows, chunk.expected_rows, journal.state.failed)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
