import subprocess
import sys
from pathlib import Path


def test_a_short_soak_finds_no_wrong_answer_hang_or_leak():
    command = [sys.executable, Path(__file__).with_name("soak.py"), "--seconds", "12"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    assert result.stdout.endswith("no wrong answer, hang or leak\n")
