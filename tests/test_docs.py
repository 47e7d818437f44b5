"""Runs the Python blocks of each page, in order, in one namespace."""

import ast
import inspect
import re
import sys
import types

import pytest
from support import ROOT, run_python

import asynctriton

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


def test_the_readmes_program_prints_its_answers():
    result = run_python(runnable_blocks(ROOT / "README.md")[0])
    assert result.stdout.split("\n")[:2] == ["[[2. 4. 6.]]", "leaving"], result.stderr


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    assert not [name for name in asynctriton.__all__ if f"`{name}`" not in reference]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert not [target for target in targets if not (page.parent / target).exists()]
