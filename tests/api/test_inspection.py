from datetime import UTC, datetime, timedelta

import pytest
from support import probe_config, write_model

from asynctriton import (
    InvalidArgumentError,
    ModelState,
    NotFoundError,
    Spec,
    TritonError,
    UnavailableError,
    model,
)


async def test_a_server_is_live_and_ready_only_between_its_start_and_its_close(serve):
    server = serve()
    assert (await server.is_live(), await server.is_ready()) == (False, False)
    async with server:
        assert (await server.is_live(), await server.is_ready()) == (True, True)
    assert (await server.is_live(), await server.is_ready("echo")) == (False, False)
    with pytest.raises(UnavailableError, match="closed"):
        await server.metadata()


async def test_only_loaded_models_and_versions_are_ready(server):
    assert await server.is_ready("echo") and await server.is_ready("echo", 1)
    assert not await server.is_ready("echo", 2)
    assert not await server.is_ready("no\0such")
    await server.unload("echo")
    assert not await server.is_ready("echo")
    assert await server.is_ready()


async def test_a_failed_load_does_not_make_a_running_server_unready(server, repository):
    write_model(repository, "broken", probe_config())
    with pytest.raises(InvalidArgumentError):
        await server.load("broken")
    assert await server.is_ready()


async def test_server_metadata_names_the_core(serve):
    async with serve(server_id="mine") as server:
        metadata = await server.metadata()
    assert metadata.name == "mine" and metadata.api_version >= (1, 34)
    assert "statistics" in metadata.extensions
    assert metadata.to_json()["version"] == metadata.version
    assert repr(metadata).startswith("ServerMetadata(name='mine', version='2.")


async def test_model_metadata_has_tensors_versions_and_properties(serve, repository):
    config = probe_config(batch=4, extra="version_policy { all {} }")
    write_model(repository, "batched", config, versions=(1, 3))
    async with serve() as server:
        batched, flow = await server.model_metadata("batched"), await server.model_metadata("flow")
        assert (await server.model_metadata("batched", 3)).versions == (3,)
    assert (batched.versions, batched.platform) == ((1, 3), "probe")
    assert batched.inputs == {"x": ("FP32", (-1, -1))}
    assert (batched.batches, batched.decoupled) == (True, False)
    assert (flow.batches, flow.decoupled) == (False, True)
    assert flow.to_json()["outputs"] == [{"name": "x_out", "datatype": "FP32", "shape": [-1]}]


async def test_a_config_is_a_mapping_with_its_gaps_filled(server):
    config = await server.config("echo")
    assert repr(config) == "ModelConfig(name='echo', backend='probe', max_batch_size=0)"
    assert config["instance_group"][0]["count"] == 1
    assert config == config.to_json() != await server.config("flow")


async def test_statistics_count_rows_batches_and_failures(serve):
    @model(inputs={"x": Spec("int32")}, outputs={"y": Spec("int32")}, max_batch_size=4)
    def positive(x):
        assert x.min() > 0
        return {"y": x}

    async with serve(models=[positive]) as server:
        await server.infer("positive", {"x": [1, 2, 3]})
        with pytest.raises(TritonError):
            await server.infer("positive", {"x": [0]})
        while not (stats := (await server.statistics("positive"))[0]).fail.count:
            pass  # A model may report after it responds.
        everything = await server.statistics()
    assert (stats.inference_count, stats.success.count, stats.fail.count) == (3, 1, 1)
    assert 0 < stats.compute_infer.seconds <= stats.success.mean < 5
    assert stats.batches[3]["compute_infer"].count == 1
    assert abs(datetime.now(UTC) - stats.last_inference) < timedelta(minutes=1)
    assert stats.to_json()["inference_stats"]["success"]["count"] == 1
    assert "3 rows" in repr(stats)
    assert [each.name for each in everything] == ["echo", "flow", "positive"]
    assert everything[0].last_inference is None


async def test_the_index_gives_states_and_reasons(server, repository):
    for name in "broken", "later":
        write_model(repository, name, probe_config())
    (repository / ".git").mkdir()
    await server.unload("flow")
    with pytest.raises(InvalidArgumentError):
        await server.load("broken")
    broken, echo, flow, later = await server.index()
    assert broken.state == ModelState.UNAVAILABLE and "the weights are missing" in broken.reason
    assert echo.to_json() == {"name": "echo", "version": "1", "state": "READY"}
    assert (flow.state, flow.reason) == (ModelState.UNAVAILABLE, "unloaded")
    assert (later.name, later.version, later.state) == ("later", None, ModelState.UNKNOWN)


@pytest.mark.parametrize("method", ["model_metadata", "config", "statistics"])
async def test_asking_about_a_wrong_model_or_version_says_which(server, method):
    ask = getattr(server, method)
    with pytest.raises(NotFoundError, match="did you mean 'echo'"):
        await ask("ecko")
    with pytest.raises(NotFoundError, match="no version 7"):
        await ask("echo", 7)
    with pytest.raises(InvalidArgumentError, match="version"):
        await ask("echo", "1")
