import os
import select
import signal
import subprocess
import sys

import pytest
from llm import tiny_models
from support import ROOT


@pytest.fixture
def chat(tmp_path):
    # With no end token and a long context, only Ctrl-C ends an answer in time.
    tiny_models.write(tmp_path, eos_token_id=None, max_position_embeddings=200_000)
    command = [sys.executable, "-W", "error", ROOT / "examples/chat.py", tmp_path]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}

    def heed_ctrl_c():  # A test run in the background inherits it ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, bufsize=0, env=environment, preexec_fn=heed_ctrl_c, **pipes
    ) as process:
        yield process
        process.kill()


def read_until(process, condition):
    output = b""
    while not condition(output):
        assert select.select([process.stdout], [], [], 60)[0], output
        more = process.stdout.read(4096)
        assert more, process.stderr.read()
        output += more


def test_ctrl_c_stops_the_answer_and_not_the_chat(chat):
    read_until(chat, lambda output: output.endswith(b"> "))
    for _ in range(2):
        chat.stdin.write(b"Hello\n")
        read_until(chat, lambda output: len(output) > 10)
        chat.send_signal(signal.SIGINT)
        read_until(chat, lambda output: output.endswith(b"[stopped]\n> "))
    _, errors = chat.communicate(timeout=60)
    assert (chat.returncode, errors) == (0, b"")
