import sys
from pathlib import Path

import pytest
from scoring.tables import MODELS

from asynctriton.cli import main


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.fixture
def score(scratch, capsys):
    """Runs the command here, on `content` if given, and gives its status and its messages."""

    def run(model, content=None, *options, source="in.csv", target="out.csv"):
        if content is not None:
            Path(source).write_bytes(content.encode() if isinstance(content, str) else content)
        reference = model if ":" in model or Path(model).is_dir() else f"{MODELS}:{model}"
        status = main(["score", source, target, reference, *options])
        return status, capsys.readouterr().err

    return run
