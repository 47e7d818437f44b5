"""docs/c-api.md must say what the source really binds."""

import ast
import re

from support import ROOT

from asynctriton.core.library import open_library

ROWS = re.findall(r"^\| `(\w+)` \| (yes|no) \| \S", (ROOT / "docs/c-api.md").read_text(), re.M)


def names_in_the_source():
    for path in (ROOT / "_ext").glob("*.px?"):
        yield from re.findall(r"(?<!&)\btriton\.(\w+)", path.read_text())
    for path in (ROOT / "asynctriton").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                # Options are named without their prefix.
                yield from (node.value, f"ServerOptions{node.value}")


def test_each_function_has_one_row_and_is_one_of_the_cores():
    assert len(dict(ROWS)) == len(ROWS) == 172
    assert all(open_library().function(name) for name, _ in ROWS)


def test_the_rows_marked_as_bound_are_those_that_the_source_calls():
    called = set(names_in_the_source())
    assert [name for name, bound in ROWS if (name in called) != (bound == "yes")] == []
