import asyncio
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support import eventually

from asynctriton import AlreadyExistsError, InvalidArgumentError, Server, Spec, live_objects, model
from asynctriton.metrics import Counter, Gauge, Histogram
from asynctriton.metrics.prometheus import Collector

SCALARS = {"inputs": {"x": Spec("int32")}, "outputs": {"y": Spec("int32")}}


async def samples(server, name):
    """The metric's values by their labels, as Prometheus's own parser reads them."""
    return [
        (sample.labels, sample.value)
        for family in text_string_to_metric_families(await server.metrics())
        for sample in family.samples
        if sample.name in (name, f"{name}_total")
    ]


async def test_tritons_counters_follow_the_requests_whatever_the_model_is_named():
    name = 'a "quoted"\\\nname'
    async with Server(models=[model(name=name, **SCALARS)(lambda x: {"y": x})]) as server:
        for _ in range(3):
            await server.infer(name, {"x": 1})
        expected = [({"model": name, "version": "1"}, 3)]
        async with asyncio.timeout(10):
            while await samples(server, "nv_inference_request_success") != expected:
                pass
        assert await samples(server, "asynctriton_requests_waiting") == [({"model": name}, 0)]


async def test_with_metrics_off_no_counter_claims_to_be_zero(serve):
    async with serve(metrics=False) as server:
        text = await server.metrics()
    assert "nv_" not in text and "asynctriton_requests_in_flight" in text


async def test_summaries_have_the_quantiles_asked_for(serve):
    async with serve(latency_summaries={0.75: 0.01}) as server:
        found = await samples(server, "nv_inference_queue_summary_us")
    assert {labels["quantile"] for labels, _ in found} == {"0.75"}


async def test_requests_in_flight_and_the_pool_are_reported(serve, probe):
    inputs = {"x": np.ones(1 << 18, np.float32)}
    async with serve(max_in_flight=2) as server:
        calls = asyncio.gather(
            *(server.infer("echo", inputs, parameters={"mode": "hold"}) for _ in range(3))
        )
        await eventually(lambda: probe.holding == 2)
        for name, value in (
            ("requests_in_flight", 2),
            ("requests_waiting", 1),
            ("request_bytes_in_flight", 2 << 20),
        ):
            assert ({"model": "echo"}, value) in await samples(server, f"asynctriton_{name}")
        probe.let_go()
        responses = await calls
        [(_, in_use)] = await samples(server, "asynctriton_pool_in_use_bytes")
        assert in_use >= len(responses) << 20


async def test_counters_gauges_and_histograms_are_reported(server):
    counter, gauge = Counter("words_total", "Words read"), Gauge("depth", labels={"queue": 1})
    histogram = Histogram("sizes", buckets=[1, 10, math.inf])
    counter.inc()
    counter.inc(np.int64(2))
    gauge.set(5)
    gauge.inc(2)
    gauge.dec()
    for size in 1, 5, 50:
        histogram.observe(size)
    assert (counter.value, gauge.value) == (3, 6)
    assert await samples(server, "words_total") == [({}, 3)]
    assert await samples(server, "depth") == [({"queue": "1"}, 6)]
    assert [count for _, count in await samples(server, "sizes_bucket")] == [1, 2, 3]
    assert await samples(server, "sizes_sum") == [({}, 56)]


async def test_a_series_lives_as_long_as_any_object_for_it(server):
    first, second = Counter("shared_total"), Counter("shared_total")
    first.labels(a=1, b=2).inc()
    second.labels(b="2", a="1").inc()
    assert live_objects()["metrics"] == 2  # The series and its family.
    del first
    assert await samples(server, "shared_total") == [({"a": "1", "b": "2"}, 2)]
    second.clear()
    assert await samples(server, "shared_total") == []
    assert live_objects()["metrics"] == 0


def test_a_child_or_a_pickle_of_a_used_metric_finds_its_own_series():
    counter = Counter("copied_total")
    counter.inc()
    counter.labels(kind="child").inc(10)
    pickle.loads(pickle.dumps(counter)).inc()
    assert (counter.value, counter.labels(kind="child").value) == (2, 10)


async def test_a_description_or_label_stays_text(server):
    odd = 'a\nfake_metric 1\n"\\ é'
    gauge = Gauge("odd", odd, {"label": odd})
    gauge.set(1)
    families = {each.name: each for each in text_string_to_metric_families(await server.metrics())}
    assert "fake_metric" not in families
    assert (
        families["odd"].documentation == odd and families["odd"].samples[0].labels["label"] == odd
    )


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Counter("two words"),
        lambda: Counter("nv_inference_count"),
        lambda: Counter("fine_total", labels={"__name__": "x"}),
        lambda: Counter("fine_total").labels(a="\0"),
        lambda: Counter("fine_total").inc(-1),
        lambda: Counter("fine_total").inc(math.nan),
        lambda: Histogram("fine", buckets=[2, 1]),
        lambda: Histogram("fine", buckets=[math.nan]),
        lambda: Histogram("fine").labels(le=1),
        lambda: Histogram("fine").observe(math.nan),
    ],
)
def test_what_prometheus_could_not_read_is_refused(mistake):
    with pytest.raises(InvalidArgumentError):
        mistake()


def test_a_name_keeps_its_kind():
    Counter("one_kind")
    with pytest.raises(AlreadyExistsError, match="already a Counter"):
        Gauge("one_kind")


@pytest.mark.one_loop
async def test_threads_may_make_update_and_drop_metrics_during_a_scrape(server):
    kept = Counter("busy_total")

    def work():
        for index in range(500):
            kept.inc()
            Histogram("brief", labels={"n": index % 3}).observe(1)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work) for _ in range(4)]
        while not all(future.done() for future in futures):
            await server.metrics()
    assert kept.value == 2000


async def test_the_collector_keeps_tritons_names_and_is_empty_once_closed(serve):
    registry = CollectorRegistry()
    server = serve()
    registry.register(Collector(server))
    async with server:
        text = generate_latest(registry).decode()
    assert 'nv_inference_count{model="echo",version="1"} 0.0' in text
    assert "# TYPE asynctriton_pool_hits_total counter" in text
    assert generate_latest(registry) == b""
