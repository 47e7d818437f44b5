"""What a model.py asks of the server, from inside it and from a worker process."""

import json

import pytest
from python_folders import DECOUPLED, PROCESSES, answering, write_python
from support import eventually

from asynctriton import InternalError, Server, Spec, current_context, model

pytestmark = pytest.mark.one_loop
NUMBERS = {"inputs": {"x": Spec("int64", (-1,))}, "outputs": {"y": Spec("int64", (-1,))}}
closed = []


@model(**NUMBERS)
def double(x):
    context = current_context()
    context.set_response_parameters(**context.parameters, id=context.requests[0].id)
    return {"y": 2 * x}


@model(**NUMBERS)
def count(x):
    try:
        for number in range(x[0]):
            yield {"y": [number]}
    finally:
        closed.append(x[0])


@model(**NUMBERS, stateful=True)
def total(x):
    state = current_context().state
    state["total"] = state.get("total", 0) + x
    return {"y": state["total"]}


# Each request names the method that is to run.
CALLER = """
    async def execute(self, requests):
        result = getattr(self, json.loads(requests[0].parameters())["do"])()
        return [text(await result if asyncio.iscoroutine(result) else result)]

    def request(self, model, value, **keywords):
        inputs = [pb.Tensor(b"x", np.array([value]))]
        return pb.InferenceRequest(model_name=model, inputs=inputs, **keywords)

    def read(self, response):
        if response.has_error():
            return [response.error().code().name, response.error().message()]
        return pb.get_output_tensor_by_name(response, "y").as_numpy().item()

    def plain(self):
        keywords = dict(request_id="r", parameters={"a": 1}, requested_output_names=["y"])
        response = self.request(b"double", 4, model_version=1, **keywords).exec()
        return [self.read(response), json.loads(response.parameters())]

    async def together(self):
        waiting = [self.request("double", n).async_exec() for n in range(3)]
        return list(map(self.read, await asyncio.gather(*waiting)))

    async def decoupled(self):
        first = self.request("count", 2).exec(decoupled=True)
        second = await self.request("count", 3).async_exec(decoupled=True)
        return [list(map(self.read, each)) for each in (second, first)]

    def cancel(self):
        responses = self.request("count", 10**9).exec(decoupled=True)
        first = self.read(next(responses))
        responses.cancel()
        return [first, *(self.read(each)[0] for each in responses)]

    def sequence(self):
        flags = pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, 0, 2, 3
        requests = [self.request("total", 5, correlation_id="s", flags=each) for each in flags]
        return [self.read(each.exec()) for each in requests]

    def failures(self):
        responses = [
            self.request("absent", 1).exec(),
            *self.request("absent", 1).exec(decoupled=True),
            self.request("double", 0.5).exec(),
            self.request("caller", 1).exec(),
            self.request("slow", 1, timeout=1000).exec(),
        ]
        return [self.read(each)[0] for each in responses]

    def control(self):
        pb.unload_model("other")
        seen = [pb.is_model_ready("other")]
        pb.load_model("other")
        seen += [pb.is_model_ready("other", "1"), pb.is_model_ready("other", "2")]
        with open(pb.get_model_dir() + "/../../other/1/model.py", "rb") as file:
            pb.load_model("copy", json.dumps(self.config), {"file:1/model.py": file.read()})
        return [*seen, self.read(self.request("copy", 1).exec())]

    def load_absent(self): pb.load_model("absent")

    def leave(self): pb.unload_model("caller")

    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.config = {key: config[key] for key in ("backend", "input", "output")}

    def metrics(self):
        families = [pb.MetricFamily(f"py_{kind.lower()}", "A test", getattr(pb.MetricFamily, kind))
                    for kind in ("COUNTER", "GAUGE", "HISTOGRAM")]
        self.series = counter, gauge, histogram = (
            families[0].Metric(labels={"model": "caller"}),
            families[1].Metric(),
            families[2].Metric(buckets=[1, 10]),
        )
        histogram.observe(5), counter.increment(2), gauge.set(7), gauge.increment(-1)
        try:
            counter.set(0)
        except pb.TritonModelException:
            return [counter.value(), gauge.value()]

    def log(self): pb.Logger.log_error("from the model")
"""


@pytest.fixture(params=["", PROCESSES], ids=["inside", "worker"])
async def server(request, tmp_path):
    write_python(tmp_path, "caller", CALLER, request.param)
    write_python(tmp_path, "other", answering("y([42])"))
    write_python(tmp_path, "slow", answering("time.sleep(0.1) or y([0])"))
    async with Server(tmp_path, models=[double, count, total]) as server:
        yield server


async def do(server, method):
    response = await server.infer("caller", {"x": [0]}, parameters={"do": method}, timeout=20)
    return json.loads(response.text("y"))


async def test_calls_of_every_kind_reach_other_models(server):
    assert await do(server, "plain") == [8, {"a": 1, "id": "r"}]
    assert await do(server, "together") == [0, 2, 4]
    assert await do(server, "decoupled") == [[0, 1, 2], [0, 1]]
    assert await do(server, "sequence") == [5, 10, 15, 5]


async def test_cancelling_a_decoupled_call_stops_its_model(server):
    closed.clear()
    assert await do(server, "cancel") == [0, "CANCELLED"]
    await eventually(lambda: closed == [10**9])


async def test_a_failed_call_is_a_response_with_its_code(server):
    codes = ["NOT_FOUND"] * 2 + ["INVALID_ARGUMENT"] * 2 + ["UNAVAILABLE"]
    assert await do(server, "failures") == codes


async def test_a_model_loads_and_unloads_models(server):
    assert await do(server, "control") == [False, True, False, 42]
    with pytest.raises(InternalError, match=r"TritonModelException.*absent"):
        await do(server, "load_absent")
    await do(server, "leave")
    await eventually(lambda: "caller" not in server.models)


async def test_metrics_and_logs_reach_the_server(server, caplog):
    await do(server, "log")
    assert ("asynctriton.models", 40, "from the model") in caplog.record_tuples
    assert await do(server, "metrics") == [2, 6]
    text = await server.metrics()
    assert 'py_counter{model="caller"} 2' in text and 'py_histogram_bucket{le="10"} 1' in text


async def test_a_model_may_load_what_it_needs_while_the_server_starts(tmp_path):
    methods = f"def initialize(self, args): pb.load_model('b')\n{answering('y([1])')}"
    write_python(tmp_path, "a", methods)
    write_python(tmp_path, "b", answering("y([2])"), DECOUPLED)
    async with Server(tmp_path, startup_models=["a"]) as server:
        assert server.models == ["a", "b"]
