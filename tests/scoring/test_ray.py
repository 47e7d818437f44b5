"""Scoring on a real Ray cluster, in a network namespace that has nothing but loopback."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scoring.tables import COMMAND, MODELS, assert_each_number_doubled_once, column, write_numbers

# Its own process ids too, so that none of Ray's processes outlives the test.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
LAUNCHER = [*ISOLATED, sys.executable, Path(__file__).with_name("loopback_ray.py")]

DATASET = """
import json, ray, scoring_models
from asynctriton.ray import Predictor

rows = ray.data.range(4000, override_num_blocks=20).map_batches(
    lambda batch: {"n": batch["id"]}
).map_batches(
    Predictor,
    fn_constructor_kwargs={"models": [scoring_models.mortal], "columns": {"x": "n"}},
    batch_size=100,
    compute=ray.data.ActorPoolStrategy(size=2),
    num_cpus=0.5,
).take_all()
with open("rows.json", "w") as file:
    json.dump(rows, file, default=int)
"""


@pytest.fixture(scope="module")
def isolation():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed; it may have no build for this Python")
    if shutil.which("unshare") is None:
        pytest.skip("Ray runs only in a network namespace, and there is no `unshare` to make one")
    trial = subprocess.run(LAUNCHER, capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"Ray runs only in a network namespace, which failed: {trial.stderr}")


@pytest.mark.timeout(300)
def test_a_killed_worker_loses_no_row_and_a_fatal_row_stops_the_job(isolation, scratch):
    write_numbers("in.csv", 8000)
    job = shlex.join([*COMMAND, "in.csv", "out.csv", f"{MODELS}:mortal", "--ray", "2"])
    dataset = shlex.join([sys.executable, "-c", DATASET])
    # One cluster serves all, since it takes longer to start than they take to run.
    doomed = shlex.join([*COMMAND, "few.csv", "no.csv", f"{MODELS}:fatal", "--ray", "1"])
    write_numbers("few.csv", 3)
    lit = "printf SIGKILL > fuse && {} && test ! -e fuse"
    done = subprocess.run(
        [*LAUNCHER, "sh", "-c", f"{lit.format(job)} && {lit.format(dataset)} && ! {doomed}"],
        env=os.environ
        | {"FUSE": str(scratch / "fuse"), "PAUSE": "0.02", "PYTHONPATH": str(MODELS.parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "a worker died 4 times" in done.stderr

    assert_each_number_doubled_once("out.csv", 8000)
    assert len(set(column("out.csv", "pid"))) >= 2
    rows = json.loads(Path("rows.json").read_text())
    assert sorted((row["n"], row["y"], row["error"]) for row in rows) == [
        (n, 2 * n, None) for n in range(4000)
    ]


def test_without_a_cluster_none_is_started(isolation, scratch):
    write_numbers("in.csv", 1)
    done = subprocess.run(
        [*ISOLATED, *COMMAND, "in.csv", "out.csv", f"{MODELS}:double", "--ray", "1"],
        env={"RAY_TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "ray start --head" in done.stderr
