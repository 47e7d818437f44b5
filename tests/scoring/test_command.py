"""`asynctriton score`, from its arguments to its exit status."""

import io
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scoring.tables import (
    COMMAND,
    MODELS,
    assert_each_number_doubled_once,
    column,
    rows_of,
    write_numbers,
)

from asynctriton.cli import main
from asynctriton.scoring import progress


def test_row_that_the_model_refuses_fails_alone(score):
    write_numbers("in.csv", 1000)
    status, messages = score("double")
    assert status == 3
    assert "999 scored, 1 failed" in messages and "row 667" in messages
    assert column("out.csv", "y") == ["" if n == 666 else f"{2 * n}.0" for n in range(1000)]
    assert [n for n, why in enumerate(column("out.csv", "error")) if "unlucky" in why] == [666]


def test_full_queue_of_the_model_fails_no_row(score):
    write_numbers("in.csv", 400)
    assert score("busy")[0] == 0
    assert_each_number_doubled_once("out.csv", 400)


def test_texts_sorted_by_length_for_the_model_come_back_in_order(score):
    texts = ["ab" * (n * 7 % 23) + str(n) for n in range(500)]
    assert score("shout", "\n".join(["text", *texts]))[0] == 0
    assert column("out.csv", "loud") == [text.upper() for text in texts]


def test_several_columns_make_one_vector(score):
    assert score("vector", "Room Count,area\n3,70.5\n", "--column", "x=area,room_count")[0] == 0
    [row] = rows_of("out.csv")
    assert (row["reversed"], row["total"]) == ("[3.0,70.5]", "73.5")


def test_lists_of_any_length_are_not_padded(score):
    lists = [[1.0, 2.0], None, [3.0], [4.0, 5.0], []]
    pq.write_table(pa.table({"x": lists}), "in.parquet")
    assert score("vector", source="in.parquet", target="out.parquet")[0] == 3
    result = pq.read_table("out.parquet").to_pydict()
    assert result["reversed"] == [[2, 1], None, [3], [5, 4], []]
    assert result["total"] == [3, None, 3, 9, 0]


def test_model_without_batches_never_sees_two_rows_as_one_input(score):
    assert score("unbatched", "x\n1\n3\n")[0] == 0
    assert column("out.csv", "share") == ["[1.0]", "[1.0]"]


def test_batch_size_declares_that_the_first_axis_is_rows(score):
    assert score("unbatched", "x\n1\n3\n", "--batch-size", "2")[0] == 0
    assert column("out.csv", "share") == ["0.25", "0.75"]


def test_stream_of_each_row_is_joined(score):
    content = "text\nab\n!\nxyz\n"
    assert score("spell", content, "--parameter", "gap=-", target="out.jsonl")[0] == 3
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["letters"] for row in rows] == ["a-b-", None, "x-y-z-"]
    assert [row["codes"] for row in rows] == [[97, 98], None, [120, 121, 122]]
    assert "can't spell" in rows[1]["error"]


def test_bytes_are_text_unless_declared_binary(score):
    assert score("to_byte", "x\n65\n255\n")[0] == 3
    assert column("out.csv", "byte") == ["A", ""]
    assert "--binary" in column("out.csv", "error")[1]
    assert score("to_byte", None, "--binary", "byte", target="out.parquet")[0] == 0
    assert pq.read_table("out.parquet")["byte"].to_pylist() == [b"A", b"\xff"]


@pytest.mark.parametrize(
    ("model", "content", "options", "message"),
    [
        ("double", "id,value\n1,2\n", [], "no column is called 'x'.*Columns found: 'id', 'value'"),
        ("double", "X,x \n1,2\n", [], "several columns are called 'x'"),
        ("double", "x\n1\n", ["--column", "xx=x"], "no input 'xx'; did you mean 'x'"),
        ("double", "x\n1\n", ["--model", "duble"], "did you mean 'double'"),
        ("double", "x\n1\n", [f"{MODELS}:shout"], "--model. Models found: 'double', 'shout'"),
        ("duble", "x\n1\n", [], "no @model 'duble'; did you mean 'double'"),
        ("absent:double", "x\n1\n", [], "can't import 'absent'"),
        ("double", None, [], "in.csv is not a file"),
    ],
)
def test_mistake_fails_before_any_work(score, model, content, options, message):
    status, messages = score(model, content, *options)
    assert status == 1
    assert re.search(message, messages)
    assert not list(Path().glob("out*"))


def test_repository_that_will_not_load_fails_with_the_reason(score):
    Path("models/broken/1").mkdir(parents=True)
    Path("models/broken/config.pbtxt").write_text('backend: "absent"')
    status, messages = score("models", "x\n1\n")
    assert status == 1 and "broken" in messages
    assert not list(Path().glob("out*"))


def test_column_of_a_hopeless_type_fails_before_any_work(score):
    pq.write_table(pa.table({"x": pa.array([1], pa.timestamp("ms"))}), "in.parquet")
    assert "'x' holds timestamp[ms]" in score("double", source="in.parquet")[1]


def test_existing_output_is_replaced_only_when_told_and_stays_private(score):
    output = Path("out.csv")
    output.write_text("precious")
    output.chmod(0o600)
    assert "--overwrite" in score("double", "x\n1\n")[1]
    assert output.read_text() == "precious"
    assert score("double", None, "--overwrite")[0] == 0
    assert column(output, "y") == ["2.0"]
    assert output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_output_is_never_the_input(score, link):
    Path("in.csv").write_text("x\n1\n")
    if link:
        link(Path("out.csv"), "in.csv")
    _, messages = score("double", None, "--overwrite", target="out.csv" if link else "in.csv")
    assert "is the input" in messages
    assert Path("in.csv").read_text() == "x\n1\n"


def test_terminal_gets_a_bar_with_rate_and_time_left(scratch):
    write_numbers("in.csv", 100)
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, "in.csv", "out.csv", f"{MODELS}:double"], stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert re.search(r"\r\[#+-+\] +\d+% \d+ rows, [\d,.]+ rows/s, 0:00:\d\d left", shown)
    assert "\r\x1b[KWrote 100 rows" in shown


def test_log_gets_few_plain_lines_that_count_only_this_runs_rate(monkeypatch):
    log, now = io.StringIO(), 0
    monkeypatch.setattr(progress.Progress, "seconds", property(lambda _: now))
    with progress.Progress(log, resumed_at=5000) as bar:
        for now in range(1, 6):
            bar.update(5000 + 100 * now, 10_000, failed=0)
    assert log.getvalue().splitlines() == [
        " 51% 5,100 rows, 100 rows/s, 0:00:49 left",
        " 52% 5,200 rows, 100 rows/s, 0:00:48 left",
        " 54% 5,400 rows, 100 rows/s, 0:00:46 left",
    ]


def test_help_needs_no_extra_and_scoring_names_the_missing_one(scratch):
    script = "import sys; sys.modules['pyarrow'] = None; import asynctriton.cli as c; c.main()"

    def run(*arguments):
        command = [sys.executable, "-c", script, "score", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert "--overwrite" in run("--help").stdout
    assert "'score' extra" in run("in.csv", "out.csv", "app:model").stderr


@pytest.mark.parametrize("option", ["--ray=0", "--column=x", "--encoding=hex", "--delimiter=ab"])
def test_malformed_option_is_a_usage_error(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["score", "in.csv", "out.csv", "app:model", option])
    assert option.partition("=")[2] in capsys.readouterr().err


def test_embedder_by_its_hub_id_gives_each_row_its_own_vector(scratch, capsys):
    texts = ["A dog runs in the park.", "Interest rates rose.", "A puppy is running outside."]
    Path("in.csv").write_text("\n".join(["Text", *texts]))
    assert main(["score", "in.csv", "out.csv", "--embedder", "Xenova/all-MiniLM-L6-v2"]) == 0
    dog, rates, puppy = (np.array(json.loads(cell)) for cell in column("out.csv", "embedding"))
    assert dog @ puppy > 0.4 > 0.2 > dog @ rates
