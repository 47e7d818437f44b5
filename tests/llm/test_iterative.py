"""Triton's iterative sequences, under a native backend and under `model.py` files."""

import asyncio
from pathlib import Path

import pytest
from support import compile_backend, write_model

from asynctriton import InvalidArgumentError, Server

SLOTS = 4
CONFIG = """
    backend: "{backend}"
    max_batch_size: {slots}
    input {{ name: "words" data_type: TYPE_STRING dims: [-1] }}
    output {{ name: "unused" data_type: TYPE_INT32 dims: [1] }}
    model_transaction_policy {{ decoupled: true }}
    instance_group {{ kind: KIND_CPU }}
    sequence_batching {{
      iterative_sequence: true
      max_sequence_idle_microseconds: 3600000000
      oldest {{ max_candidate_sequences: {slots} }}
    }}
"""
MODEL = """
    import json

    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def initialize(self, args):
            self.left = {}

        def execute(self, requests):
            for request in requests:
                key = request.correlation_id()
                if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                    self.left[key] = json.loads(request.parameters())["from"]
                self.left[key] -= 1
                parameters = {"left": self.left[key], "batch": len(requests)}
                response = pb.InferenceResponse([], parameters=parameters)
                sender = request.get_response_sender()
                if self.left[key]:
                    sender.send(response)
                    request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                else:
                    sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backends")
    compile_backend(Path(__file__).with_name("countdown.c"), directory)
    return directory


@pytest.fixture(params=["countdown", "python"])
async def server(request, tmp_path, native):
    config = CONFIG.format(backend=request.param, slots=SLOTS)
    write_model(tmp_path, "m", config, files={"model.py": MODEL})
    async with Server(tmp_path, backend_directory=native) as server:
        yield server


def countdown(server, start, words=("go",)):
    return server.stream("m", {"words": [list(words)]}, parameters={"from": start}, timeout=20)


async def collect(stream):
    return [response.parameters async for response in stream]


async def test_a_rescheduled_request_comes_back_until_it_is_done_and_shares_batches(server):
    starts = range(200, 200 + 3 * SLOTS)
    answers = await asyncio.gather(*(collect(countdown(server, start)) for start in starts))
    for start, answer in zip(starts, answers, strict=True):
        assert [each["left"] for each in answer] == list(reversed(range(start)))
    assert 1 < max(each["batch"] for answer in answers for each in answer) <= SLOTS


async def test_a_cancelled_request_frees_its_slot(server):
    for _ in range(10 * SLOTS):
        async with countdown(server, 1 << 60) as stream:
            await anext(stream)
    assert len(await collect(countdown(server, 3))) == 3


async def test_a_request_of_no_strings_is_refused_before_it_can_crash_the_sequencer(server):
    with pytest.raises(InvalidArgumentError, match="must not be empty"):
        await collect(countdown(server, 2, words=()))
    assert len(await collect(countdown(server, 2))) == 2
