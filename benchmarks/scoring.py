"""Times `asynctriton score` beside the scripts that one would write instead.

python benchmarks/scoring.py tables [--rows N]    # a model that does nothing, beside pyarrow
python benchmarks/scoring.py memory               # peak memory at one and ten million rows
python benchmarks/scoring.py embedder [--rows N]  # beside onnxruntime in batches of 32

Each contender is a whole process, start-up included. They take turns, and the median counts.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

HERE = Path(__file__).absolute().parent
SCORE = [sys.executable, "-m", "asynctriton", "score", "--overwrite"]
FORMATS = "parquet", "csv", "jsonl"

MODEL = """
from asynctriton import Spec, model

@model(inputs={"x": Spec("float32")}, outputs={"y": Spec("float32")}, max_batch_size=4096)
def nothing(x):
    return {"y": x}
"""
MAKE_TABLE = """
import json, sys, numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.parquet as pq
rows, random = int(sys.argv[1]), np.random.default_rng(0)
table = pa.table({
    "id": np.arange(rows), "x": random.random(rows, np.float32),
    "weight": random.random(rows), "group": random.integers(100, size=rows),
})
pq.write_table(table, "in.parquet")
if sys.argv[2:]:
    pyarrow.csv.write_csv(table, "in.csv")
    with open("in.jsonl", "w") as file:
        file.writelines(f"{json.dumps(row)}\\n" for row in table.to_pylist())
"""
CHECK_TABLE = """
import pyarrow.parquet as pq
assert pq.read_table("out.parquet")["y"] == pq.read_table("in.parquet")["x"]
"""
COPIES = {
    "parquet": """
import pyarrow.parquet as pq
pq.write_table(pq.ParquetFile("in.parquet").read(), "copy.parquet")
""",
    "csv": "import pyarrow.csv as csv; csv.write_csv(csv.read_csv('in.csv'), 'copy.csv')",
    # pyarrow can't write JSON.
    "jsonl": """
import json
with open("in.jsonl") as lines, open("copy.jsonl", "w") as file:
    file.writelines(f"{json.dumps(json.loads(line))}\\n" for line in lines)
""",
}
USUAL_SCRIPT = """
import csv, sys, numpy as np
from embedding import Direct
direct = Direct()
with open("in.csv", newline="") as file:
    texts = [row["text"] for row in csv.DictReader(file)]
order = np.argsort([len(text) for text in texts]) if sys.argv[1:] else np.arange(len(texts))
batches = [order[start : start + 32] for start in range(0, len(texts), 32)]
vectors = np.concatenate([direct.embed([texts[row] for row in batch]) for batch in batches])
np.save("usual.npy", vectors[np.argsort(order)])
"""
CHECK_VECTORS = """
import numpy as np, pyarrow.parquet as pq
ours = np.array(pq.read_table("out.parquet")["embedding"].to_pylist())
np.testing.assert_allclose(ours, np.load("usual.npy"), atol=1e-5)
"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *map(str, arguments)]


def run(command):
    """The seconds and the peak MiB of a process."""
    started = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(HERE)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages.decode())
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def race(commands, rounds):
    times = [[run(command)[0] for command in commands] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def tables(rows, rounds):
    run(python(MAKE_TABLE, rows or 1_000_000, "in every format"))
    for kind in FORMATS:
        score = [*SCORE, f"in.{kind}", f"out.{kind}", "app:nothing"]
        ours, copy = race([score, python(COPIES[kind])], rounds)
        print(f"{kind:8} score {ours:5.2f} s   copy {copy:5.2f} s   {copy / ours:.2f} x its rate")
    run(python(CHECK_TABLE))


def memory(rows, rounds):
    peaks = []
    for count in (rows := rows or 1_000_000), 10 * rows:
        run(python(MAKE_TABLE, count))
        runs = [run([*SCORE, "in.parquet", "out.parquet", "app:nothing"]) for _ in range(rounds)]
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        [copy] = race([python(COPIES["parquet"])], rounds)
        print(f"{count:12,} rows: {peak:4.0f} MiB, {seconds:.2f} s; a copy takes {copy:.2f} s")
        peaks.append(peak)
    print(f"{peaks[1] / peaks[0] - 1:+.0%} for ten times the rows")


def embedder(rows, rounds):
    from embedding import SOURCE, mixed_texts

    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(mixed_texts(rows or 5000))])
    score = [*SCORE, "in.csv", "out.parquet", "--embedder", SOURCE]
    ours, *others = race([score, python(USUAL_SCRIPT), python(USUAL_SCRIPT, "sorted")], rounds)
    run(python(CHECK_VECTORS))
    print(f"score {ours:.1f} s")
    for name, seconds in zip(["in file order", "sorted by length"], others, strict=True):
        print(f"batches of 32 {name}: {seconds:.1f} s; score has {seconds / ours:.2f} x its rate")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=["tables", "memory", "embedder"])
    parser.add_argument("--rows", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("app.py").write_text(MODEL)
        globals()[arguments.benchmark](arguments.rows, arguments.rounds)
