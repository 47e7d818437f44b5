"""Whatever stops a job, the same command finishes it with every row exactly once."""

import json
import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scoring.tables import COMMAND, MODELS, assert_each_number_doubled_once, column, write_numbers

from asynctriton.scoring import checkpoint
from asynctriton.scoring.checkpoint import Checkpoint, Journal

ROWS = 2000
WEIGHED = """
import numpy as np
from asynctriton import Spec, model

WEIGHT = np.load("weight.npy")

@model(inputs={"x": Spec("float64", ())}, outputs={"y": Spec("float64", ())}, max_batch_size=32)
def weighed(x):
    return {"y": WEIGHT * x}
"""


def run(target="out.csv", model=f"{MODELS}:mortal", *options, disk=None, **variables):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (disk, disk))

    return subprocess.run(
        [*COMMAND, "in.csv", target, model, *options],
        env=os.environ | variables,
        preexec_fn=limit if disk else None,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def numbers(scratch):
    write_numbers("in.csv", ROWS)


@pytest.fixture
def stopped(numbers, score, monkeypatch):
    """A job that was interrupted after its first rows."""
    append = Journal.append

    def append_and_stop(*arguments):
        append(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", append_and_stop)
        assert score("mortal")[0] == 130


@pytest.mark.parametrize(("signal", "status"), [("SIGKILL", -9), ("SIGINT", 130), ("SIGTERM", 130)])
def test_job_goes_on_after_a_signal(numbers, score, signal, status):
    Path("fuse").write_text(signal)
    first = run(FUSE="fuse", PAUSE="0.04")
    assert first.returncode == status
    assert "Traceback" not in first.stderr
    assert not Path("out.csv").exists()

    status, messages = score("mortal")
    assert status == 0 and "Resuming after row" in messages
    assert_each_number_doubled_once("out.csv", ROWS)
    processes = column("out.csv", "pid")
    assert processes[0] != processes[-1] == str(os.getpid())
    assert not Path("out.csv.partial").exists()


@pytest.mark.parametrize("target", ["out.csv", "out.parquet"])
def test_job_goes_on_after_a_write_that_found_no_room(numbers, score, target):
    first = run(target, disk=20_000)
    assert first.returncode == 1
    assert "File too large" in first.stderr and "rows are saved" in first.stderr
    assert not Path(target).exists()

    assert "Resuming" in score("mortal", target=target)[1]
    if target == "out.csv":
        assert_each_number_doubled_once(target, ROWS)
    else:
        assert pq.read_table(target)["y"].to_pylist() == [2 * n for n in range(ROWS)]


@pytest.mark.parametrize("target", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("moved", [False, True])
def test_job_killed_as_its_output_appears_is_finished(numbers, score, target, moved):
    script = f"""
import os, sys
from asynctriton.cli import main
from asynctriton.scoring import checkpoint

move = checkpoint._move
def die_at_the_output(source, target):
    if target.name != {target!r} or {moved}:
        move(source, target)
    if target.name == {target!r}:
        os._exit(9)
checkpoint._move = die_at_the_output
main(["score", "in.csv", {target!r}, "{MODELS}:mortal"])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    status, messages = score("mortal", target=target)
    assert status == 0 and "Wrote 2,000 rows" in messages
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", target]


def test_changed_input_is_refused_though_its_size_and_time_are_the_same(stopped, score):
    source = Path("in.csv")
    before = source.stat()
    source.write_text(source.read_text().replace("001,1\n", "001,7\n"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    status, messages = score("mortal")
    assert status == 1 and "the input changed" in messages and "--restart" in messages

    assert score("mortal", None, "--restart")[0] == 0
    assert column("out.csv", "y")[:3] == ["0.0", "14.0", "4.0"]


def test_input_that_was_only_touched_resumes(stopped, score):
    Path("in.csv").touch()
    assert "Resuming" in score("mortal")[1]
    assert_each_number_doubled_once("out.csv", ROWS)


def test_refusal_for_another_model_or_option_keeps_the_progress(stopped, score):
    assert "the model changed" in score("double")[1]
    assert "the options changed" in score("mortal", None, "--column", "x=id")[1]
    assert "Resuming" in score("mortal")[1]


def test_changed_code_or_weights_of_the_model_are_refused(numbers):
    np.save("weight.npy", 2.0)
    Path("app.py").write_text(WEIGHED)
    assert "rows are saved" in run("out.csv", "app:weighed", disk=20_000).stderr

    np.save("weight.npy", 3.0)
    assert "weight.npy changed" in run("out.csv", "app:weighed").stderr
    np.save("weight.npy", 2.0)
    Path("app.py").write_text(WEIGHED.replace("WEIGHT * x", "WEIGHT + x + 1"))
    assert "the model changed" in run("out.csv", "app:weighed").stderr


def test_checkpoint_of_another_version_is_refused_by_number(stopped, score):
    path = Path("out.csv.partial/checkpoint.json")
    saved = json.loads(path.read_text())
    assert saved["version"] == checkpoint.VERSION
    path.write_text(json.dumps(saved | {"version": 99}))
    assert "format version 99" in score("mortal")[1]


def test_saved_rows_that_were_cut_short_are_refused(stopped, score):
    os.truncate("out.csv.partial/rows", 10)
    assert "cut short" in score("mortal")[1]


def test_second_job_on_the_same_output_is_refused(numbers, score):
    with Journal(Path("out.csv").resolve(), overwrite=False, restart=False):
        assert "another job is writing" in score("mortal")[1]


def test_input_that_changes_during_the_job_gives_no_output(numbers, score, monkeypatch):
    append = Journal.append
    monkeypatch.setattr(Journal, "append", lambda *it: (append(*it), os.utime("in.csv", (1, 1))))
    assert "changed while it was being read" in score("mortal")[1]
    assert not Path("out.csv").exists()


def test_damaged_checkpoint_is_refused_and_never_misread():
    original = Checkpoint({"the input": "ab12"}, rows=1234, size=56789, failed=1, first_failure="é")
    data = original.dump()
    assert Checkpoint.parse(data) == original
    splices = [b"", b"0", b"-", b".0", b"null", b'"', b"{}", b"[" * 100_000, b"\xff", b"9" * 5000]
    rng, refused = random.Random(7), 0
    for _ in range(5000):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged) + 1)
            damaged[at : at + rng.choice([0, 1, 1, 9, 99])] = rng.choice(
                [*splices, rng.randbytes(1)]
            )
        try:
            assert Checkpoint.parse(bytes(damaged)) == original
        except ValueError as error:
            assert "damaged" in str(error) or "format version" in str(error)
            refused += 1
    assert refused > 4500
