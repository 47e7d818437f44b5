"""What goes in comes out unchanged, in each format."""

import datetime
import json
import uuid
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scoring.tables import column, rows_of

FORMATS = ["csv", "tsv", "jsonl", "parquet"]
IDS = ["007", "2024-01-02", 'a "b",\tc\r\nd', "NA", "=1+1", " é ", ""]


def read_back(path):
    match Path(path).suffix:
        case ".parquet":
            return pq.read_table(path).to_pylist()
        case ".jsonl":
            return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]
        case suffix:
            return rows_of(path, "\t" if suffix == ".tsv" else ",")


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_columns_are_untouched_from_any_format_to_any_other(score, first, second):
    pq.write_table(pa.table({"id": IDS, "text": ["é"] * 7, "x": range(7)}), "in.parquet")
    assert score("shout", source="in.parquet", target=f"a.{first}")[0] == 0
    assert score("double", source=f"a.{first}", target=f"b.{second}")[0] == 0
    rows = read_back(f"b.{second}")
    assert list(rows[0]) == ["id", "text", "x", "loud", "error", "y", "double_error"]
    assert [row["id"] for row in rows] == IDS
    assert [(row["loud"], float(row["y"])) for row in rows] == [("É", 2 * n) for n in range(7)]


RICH = pa.table(
    {
        "x": pa.array([1, 2], pa.int8()),
        "when": [datetime.datetime(2024, 1, 2, 3, 4, 5), None],
        "money": [Decimal("1.10"), None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "blob": [b"\xff\0", None],
        "nest": [{"tags": ["a", None], "odd": float("inf")}, None],
        "pairs": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
        "key": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
        "nothing": [None, None],
    },
    metadata={"made by": "a test"},
)


def test_parquet_keeps_its_types_and_metadata(score):
    pq.write_table(RICH, "in.parquet", row_group_size=1)
    assert score("double", source="in.parquet", target="out.parquet")[0] == 0
    before, after = pq.read_table("in.parquet"), pq.read_table("out.parquet")
    assert after.select(before.column_names).schema == before.schema
    assert after.select(before.column_names).to_pylist() == before.to_pylist()
    assert after.schema.metadata[b"made by"] == b"a test"


def test_every_parquet_type_has_a_text_form(score):
    pq.write_table(RICH, "in.parquet")
    assert score("double", source="in.parquet", target="out.jsonl")[0] == 0
    first, second = read_back("out.jsonl")
    assert first == {
        "x": 1,
        "when": "2024-01-02 03:04:05.000000",
        "money": 1.1,
        "kind": "a",
        "blob": "/wA=",
        "nest": {"tags": ["a", None], "odd": "Infinity"},
        "pairs": [{"key": "k", "value": 1}],
        "key": "00000000-0000-0000-0000-000000000001",
        "nothing": None,
        "y": 2.0,
        "error": None,
    }
    assert {key for key, value in second.items() if value is not None} == {"x", "kind", "y"}
    assert score("double", source="in.parquet")[0] == 0
    assert column("out.csv", "money") == ["1.10", ""]


def test_json_lines_keep_their_own_text(score):
    lines = ['{"n": 1.10, "x": 1, "big": 123456789012345678901}', '{"x":"2","late":{} }']
    assert score("double", "\r\n\r\n".join(lines), source="in.jsonl", target="out.jsonl")[0] == 0
    assert Path("out.jsonl").read_text().splitlines() == [
        '{"n": 1.10, "x": 1, "big": 123456789012345678901,"y":2.0,"error":null}',
        '{"x":"2","late":{},"y":4.0,"error":null}',
    ]


def test_late_keys_and_mixed_values_of_json_lines_are_not_lost_or_rounded(score):
    lines = '{"x":1,"id":9007199254740993,"v":[1]}\n' * 40_000 + '{"x":2,"id":0.5,"late":true}'
    assert score("double", lines, source="in.jsonl", target="out.parquet")[0] == 0
    assert pq.read_table("out.parquet").drop_columns("error")[-2:].to_pylist() == [
        {"x": 1, "id": "9007199254740993", "v": [1], "late": None, "y": 2.0},
        {"x": 2, "id": "0.5", "v": None, "late": True, "y": 4.0},
    ]


@pytest.mark.parametrize(
    "line",
    [b'{"x": 2', b"[2]", b'{"x": 2} {"x": 2}', b'{"x":2,"t":"\xe9"}', b"[" * 200_000, b"{}"],
    ids=["cut", "list", "two", "latin-1", "deep", "empty"],
)
def test_bad_json_line_fails_alone(score, line):
    content = b'{"x":1}\n%s\n{"x":3}\n' % line
    assert score("double", content, source="in.jsonl", target="out.jsonl")[0] == 3
    rows = read_back("out.jsonl")
    assert [row["y"] for row in rows] == [2, None, 6]
    assert [bool(row["error"]) for row in rows] == [False, True, False]


def test_half_of_a_surrogate_pair_fails_its_row(score):
    assert score("shout", '{"text":"\\ud83d"}\n{"text":"a"}', source="in.jsonl")[0] == 3
    assert column("out.csv", "loud") == ["", "A"]


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        ("in.jsonl", '[{"x": 1}]', "no line that is a JSON object"),
        ("in.parquet", "x\n1\n", "as Parquet"),
        ("in.xlsx", "", "must end in one of .csv"),
    ],
)
def test_file_of_another_kind_is_refused_by_name(score, source, content, message):
    status, messages = score("double", content, source=source)
    assert status == 1 and message in messages


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\t=1", "  =1", "\uff1d1"])
def test_text_from_a_model_is_no_formula_in_csv_and_is_exact_elsewhere(score, text):
    line = json.dumps({"text": text})
    score("shout", line, source="in.jsonl")
    assert column("out.csv", "loud") == [f"'{text}"]
    score("shout", source="in.jsonl", target="out.jsonl")
    assert read_back("out.jsonl")[0]["loud"] == text


def test_text_from_a_model_is_quoted_so_that_no_other_delimiter_splits_it(score):
    score("shout", "id,text\n1,a;=b\n")
    assert Path("out.csv").read_text().endswith(',"A;=B",\n')


def test_repeated_column_names_stay_in_csv_and_are_refused_elsewhere(score):
    assert score("double", "a,a,x\n1,2,3\n")[0] == 0
    assert Path("out.csv").read_text() == "a,a,x,y,error\n1,2,3,6.0,\n"
    assert "several columns are called 'a'" in score("double", target="out.parquet")[1]
