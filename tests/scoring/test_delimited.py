"""CSV and TSV files as people save them."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scoring.tables import column, rows_of

from asynctriton.scoring.sources import delimited, text

CLEAN = 'id,text,price\n007,ab,1.5\n008,"c,\né",-0.25\n'
SEMICOLONS = 'id;text;price\n007;ab;1,5\n008;"c,\né";-0,25\n'
SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": 'id,text,price\r\n007,ab,1.5\r\n008,"c,\né",-0.25\r\n',
    "old Mac line ends": 'id,text,price\r007,ab,1.5\r008,"c,\né",-0.25',
    "semicolons and decimal commas": SEMICOLONS,
    "semicolons and decimal points": SEMICOLONS.replace("1,5", "1.5").replace("0,25", "0.25"),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "header case and spaces": CLEAN.replace("text,price", " TEXT ,Price "),
    "empty rows": CLEAN.replace("1.5\n", "1.5\n\n,,\n  \n") + ",,\n\n",
    "title": "Prices, March\n\n" + CLEAN,
    "padded title": "Prices,,\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + SEMICOLONS,
    "space after commas": 'id, text, price\n007, ab, 1.5\n008, "c,\né", -0.25\n',
    "trailing commas": CLEAN.replace("5\n", "5,\n"),
    "spaces and exponents": CLEAN.replace("1.5", " 1.5E+00 "),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_file_as_saved_gives_the_clean_result(score, content):
    assert score("by_letter", content)[0] == 0
    assert column("out.csv", "id") == ["007", "008"]
    assert column("out.csv", "cost") == ["3.0", "-1.0"]


def test_number_that_may_have_a_thousands_point_stops_the_job(score):
    status, messages = score("double", "id;x\na;1.234\nb;2\n")
    assert status == 1
    assert "1.234" in messages and "--decimal" in messages
    assert score("double", None, "--decimal", ".")[0] == 0
    assert column("out.csv", "y") == ["2.468", "4.0"]


@pytest.mark.parametrize(
    "content",
    ["id;x\na;1,5\nb;1.234\n", 'id,x\na,1.5\nb,"1,234"\n', "id\tx\na\t1.5\nb\t1,234\n"],
)
def test_thousands_mark_is_never_read_as_a_decimal_mark(score, content):
    assert score("double", content)[0] == 3
    good, bad = rows_of("out.csv")
    assert (good["y"], bad["y"]) == ("3.0", "")
    assert "--decimal" in bad["error"]


def test_decimal_comma_that_first_shows_late_is_read_unless_doubtful(score):
    assert score("double", "id;x\n" + "a;1\n" * 3000 + "b;2,5\nc;2,500\n")[0] == 3
    assert column("out.csv", "y")[-3:] == ["2.0", "5.0", ""]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'b,2,"open', "quote"),
        (b'b,2,"a"b', "quote"),
        (b"b,2", "2 cell(s)"),
        (b"b,2,c,precious", "left over: precious"),
        (b"b,2,caf\xe9", "--encoding"),
    ],
)
def test_malformed_row_fails_alone_and_in_its_place(score, line, reason):
    assert score("double", b'id,x,note\na,1,\n%s\nc,3,\nd,4,"z"\n' % line)[0] == 3
    assert column("out.csv", "id") == ["a", "b", "c", "d"]
    assert column("out.csv", "y") == ["2.0", "", "6.0", "8.0"]
    assert reason in column("out.csv", "error")[1]


def test_other_encoding_is_named_and_then_read(score):
    status, messages = score("shout", "text\ncafé\n".encode("utf-16"))
    assert status == 1 and "--encoding" in messages
    assert score("shout", None, "--encoding", "utf-16")[0] == 0
    assert column("out.csv", "loud") == ["CAFÉ"]


def test_tsv_without_quoting_keeps_its_quotes(score):
    assert score("shout", 'id\ttext\n1\t"Hi" she said\n2\t"no\n3\tyes\n', source="in.tsv")[0] == 0
    assert column("out.csv", "text") == ['"Hi" she said', '"no', "yes"]


def test_data_row_that_holds_a_column_name_is_not_taken_for_the_header(score):
    status, messages = score("shout", "id,kind\n1,image\n2,text\n3,sound\n")
    assert status == 1
    assert "Columns found: 'id', 'kind'" in messages


def test_quoted_empty_cell_of_a_single_column_is_a_row(score):
    assert score("shout", 'text\na\n""\n\nb\n')[0] == 0
    assert column("out.csv", "loud") == ["A", "", "B"]


def test_left_out_title_and_likely_total_are_mentioned(score):
    _, messages = score("double", "Sales\nid,x\na,1\nTotal,1\n")
    assert "1 line(s) above the header" in messages and "may be a total" in messages


def test_header_alone_gives_a_header_and_an_empty_file_a_message(score):
    assert score("double", "id,x\n")[0] == 0
    assert Path("out.csv").read_text() == "id,x,y,error\n"
    assert "is empty" in score("double", "", target="other.csv")[1]


def test_quotes_broken_on_every_line_are_refused_and_not_reread_for_ever(score):
    status, messages = score("double", "id,x\n" + 'a","b\n' * 20_000)
    assert status == 1 and "broken quotes" in messages


def test_endless_line_is_refused(score, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_ROW", 1 << 20)
    assert "has a line over 1 MiB" in score("shout", "text\n" + "a" * (3 << 20))[1]


def read(path):
    source = delimited.DelimitedSource(path, "utf-8", ",", lambda names: True)
    return [
        (list(row.values()), chunk.errors.get(index))
        for chunk in source.chunks()
        for index, row in enumerate(chunk.table.to_pylist())
    ]


AWKWARD = st.text('a é,"\n\r\0\ufeff', max_size=5)
quick = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])


@quick
@given(st.lists(st.tuples(AWKWARD, AWKWARD.map("x{}".format))), st.integers(4, 60))
def test_cells_survive_wherever_a_block_ends(tmp_path, monkeypatch, rows, block):
    monkeypatch.setattr(text, "BLOCK", block)
    content = io.StringIO()
    csv.writer(content).writerows([("a", "b"), *rows])
    (path := tmp_path / "in.csv").write_text(content.getvalue(), "utf-8", newline="")
    assert read(path) == [(list(row), None) for row in rows]


@quick
@given(st.lists(st.tuples(AWKWARD, AWKWARD).map(",".join), max_size=3).map("\n".join))
def test_fast_reader_agrees_with_the_careful_one_on_any_text(tmp_path, monkeypatch, body):
    (path := tmp_path / "in.csv").write_text(f"a,b\n{body}", "utf-8", newline="")
    fast = read(path)
    with monkeypatch.context() as patch:
        patch.setattr(delimited.DelimitedSource, "_read_regular", lambda *_: None)
        assert read(path) == fast
