"""Runs the Python blocks of each page, in order, in one namespace."""

import ast
import inspect
import re
import sys
import types

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]* -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def runnable_blocks(page):
    return [code for excuse, code in BLOCK.findall(page.read_text()) if not excuse]


@pytest.mark.one_loop
@pytest.mark.parametrize("page", [*filter(runnable_blocks, PAGES)], ids=lambda page: page.name)
async def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    try:
        for source in runnable_blocks(page):
            code = compile(source, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(running := eval(code, vars(module))):
                await running
    finally:
        vars(module).clear()
