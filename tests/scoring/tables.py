"""What the scoring tests share."""

import csv
import sys
from pathlib import Path

MODELS = Path(__file__).with_name("scoring_models.py")
COMMAND = [sys.executable, "-m", "asynctriton", "score"]


def rows_of(path, delimiter=","):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def column(path, name):
    return [row[name] for row in rows_of(path)]


def write_numbers(path, count):
    Path(path).write_text("id,x\n" + "".join(f"00{n},{n}\n" for n in range(count)))


def assert_each_number_doubled_once(path, count):
    assert [(row["id"], row["y"]) for row in rows_of(path)] == [
        (f"00{n}", f"{2 * n}.0") for n in range(count)
    ]
