import time

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import eventually

import asynctriton.opentelemetry
from asynctriton import (
    SequenceStep,
    Server,
    Spec,
    Tracing,
    TritonError,
    current_context,
    ensemble,
    model,
)

N = Spec("int32", (-1,))


@model(inputs={"x": N}, outputs={"y": N})
def first(x):
    current_context().report_activity("looked")
    return {"y": 10 // int(x[0]) + x}


@model(inputs={"y": N}, outputs={"z": N})
def second(y):
    return {"z": -y}


both = ensemble("both", [first, second], inputs={"x": N}, outputs={"z": N})


@pytest.fixture
async def server():
    async with Server(models=[first, second, both]) as server:
        yield server


async def test_a_trace_has_every_stage_in_order(server):
    traces, before = [], time.monotonic_ns()
    await server.infer("first", {"x": [5]}, request_id="r", trace=Tracing(traces.append))
    [trace] = traces
    span = trace.root
    assert (trace.request_id, trace.error, span.model, span.version) == ("r", None, "first", 1)
    [(name, looked)] = span.activities
    stages = "request_start", "queue_start", "compute_start", "compute_end", "request_end"
    times = [before, *(span.timestamps[stage] for stage in stages), time.monotonic_ns()]
    assert name == "looked" and times == sorted(times) and times[3] < looked < times[4]
    assert not span.inputs


async def test_an_ensembles_trace_has_its_steps_and_their_tensors(server):
    traces = []
    await server.infer("both", {"x": [5]}, trace=Tracing(traces.append, tensors=True))
    steps = traces[0].root.children
    assert [step.model for step in steps] == ["first", "second"]
    assert (steps[0].inputs["x"], steps[1].inputs["y"]) == (5, 7)
    assert [(name, array.tolist()) for name, array in steps[1].outputs] == [("z", [-7])]


async def test_failed_and_refused_requests_free_their_traces():
    traces = []
    stateful = model(name="s", inputs={"y": N}, outputs={"z": N}, stateful=True, max_batch_size=2)(
        second.function
    )
    async with Server(models=[first, stateful], tracing=Tracing(traces.append)) as server:
        with pytest.raises(TritonError):
            await server.infer("first", {"x": [0]})
        with pytest.raises(TritonError):
            await server.infer("s", {"y": [[0], [0]]}, sequence=SequenceStep(1, start=True))
        await eventually(lambda: len(traces) == 2)
    assert "ZeroDivisionError" in traces[0].error and "batch-size 1" in traces[1].error


async def test_one_request_in_every_few_is_sampled():
    traces = []
    async with Server(models=[second], tracing=Tracing(traces.append, every=3)) as server:
        for n in range(7):
            await server.infer("second", {"y": [n]}, request_id=str(n))
    assert [trace.request_id for trace in traces] == ["2", "5"]


async def test_a_handler_that_raises_fails_no_request(server, caplog):
    assert await server.infer("second", {"y": [1]}, trace=Tracing(lambda trace: 1 / 0))
    assert "trace handler failed" in caplog.text


async def test_opentelemetry_spans_appear_under_the_callers(server):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with provider.get_tracer("test").start_as_current_span("route"):
        await server.infer("both", {"x": [5]}, trace=asynctriton.opentelemetry.tracing(provider))
    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert {(names[span.parent.span_id], span.name) for span in spans if span.parent} >= {
        ("route", "infer both"),
        ("infer both", "infer first"),
        ("infer first", "queue"),
        ("infer second", "compute"),
    }
    route = next(span for span in spans if span.name == "route")
    assert all(abs(span.start_time - route.start_time) < 5e9 for span in spans)


async def test_trace_of_an_ensemble_has_the_error_of_its_streaming_step():
    @model(inputs={"x": N}, outputs={"y": N})
    def breaking(x):
        yield {"y": x}
        raise ValueError("it broke")

    traces = []
    flow = ensemble("flow", [breaking], inputs={"x": N}, outputs={"y": N})
    async with Server(models=[flow], tracing=Tracing(traces.append)) as server:
        with pytest.raises(TritonError):
            async for _ in server.stream("flow", {"x": [1]}):
                pass
        await eventually(lambda: traces)
    assert "it broke" in traces[0].error
