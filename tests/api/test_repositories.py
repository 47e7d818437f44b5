import asyncio
import shutil

import pytest
from api.models import answer, constant_files, pipeline_config, write_constant
from support import eventually, write_model

from asynctriton import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    Server,
    Spec,
    TritonError,
    UnsupportedError,
    ensemble,
    model,
)


def passes(name, source="x", target="y"):
    specs = {"inputs": {source: Spec("int32")}, "outputs": {target: Spec("int32")}}
    return model(name=name, **specs)(lambda **inputs: {target: inputs[source] + 1})


async def test_several_repositories_are_served_at_once(tmp_path):
    write_constant(tmp_path / "a", "one", 1)
    write_constant(tmp_path / "b", "two", 2)
    async with Server([tmp_path / "a", tmp_path / "b", tmp_path / "a"]) as server:
        assert (await answer(server, "one"), await answer(server, "two")) == (1, 2)


async def test_a_name_in_two_repositories_fails_the_start(tmp_path):
    for repository in "ab":
        write_constant(tmp_path / repository, "same", 1)
    with pytest.raises(TritonError, match="not unique"):
        await Server([tmp_path / "a", tmp_path / "b"]).start()


async def test_a_registered_repository_serves_until_it_is_unregistered(server, tmp_path):
    write_constant(tmp_path / "more", "one", 1)
    write_constant(tmp_path / "more", "echo", 2)
    with pytest.raises(AlreadyExistsError, match="'echo'"):
        await server.register(tmp_path / "more")
    assert await server.register(tmp_path / "more", names={"echo": "two"}) == ["two", "one"]
    with pytest.raises(AlreadyExistsError):
        await server.register(tmp_path / "more")
    await server.load("two")
    assert await answer(server, "two") == 2
    assert [entry.name for entry in await server.index()] == ["echo", "flow", "one", "two"]
    await server.unregister(tmp_path / "more")
    assert server.models == ["echo", "flow"]
    with pytest.raises(NotFoundError):
        await server.load("one")
    with pytest.raises(NotFoundError):
        await server.unregister(tmp_path / "more")


async def test_registering_a_missing_folder_or_a_bad_name_changes_nothing(server, tmp_path):
    write_constant(tmp_path / "more", "one", 1)
    with pytest.raises(NotFoundError, match="no folder"):
        await server.register(tmp_path / "nowhere")
    with pytest.raises(NotFoundError, match="no folder"):
        await server.register(tmp_path / "more", names={"..": "up"})
    with pytest.raises(InvalidArgumentError):
        await server.register(tmp_path / "more", names={"one": "a/b"})
    assert len(await server.index()) == 2


async def test_models_load_and_unload_after_a_repository_is_deleted(server, repository):
    shutil.rmtree(repository)
    await server.load(passes("late"))
    assert (await server.infer("late", {"x": 1}))["y"] == 2
    await server.unload("echo")
    assert server.models == ["flow", "late"]


async def test_a_given_config_holds_until_the_model_is_loaded_without_one(server):
    await server.load("echo", config={**await server.config("echo"), "max_batch_size": 8})
    assert server.signature("echo").max_batch_size == 8
    await server.load("echo")
    assert server.signature("echo").max_batch_size == 0


@pytest.mark.parametrize("config", [{"max_batch_sise": 1}, {"name": {1}}, "text", {"name": "a"}])
async def test_a_wrong_config_leaves_the_model_serving(server, config):
    with pytest.raises(TritonError):
        await server.load("echo", config=config)
    assert (await server.infer("echo", {"x": [1.0]}))["x_out"] == 1


async def test_a_syntax_error_in_a_config_is_named_with_its_line(server, repository, capfd):
    write_model(repository, "typo", 'backend: "probe"\nmax_batch_sise: 1')
    with pytest.raises(TritonError, match=r"config.pbtxt:2:\d+: .*max_batch_sise"):
        await server.load("typo")
    assert capfd.readouterr().err.count("max_batch_sise") == 1


async def test_a_version_policy_picks_the_versions_that_serve(tmp_path):
    for version in 1, 2, 3:
        write_constant(tmp_path, "m", 10 * version, version)
    async with Server(tmp_path) as server:
        assert (await server.model_metadata("m")).versions == (3,)
        policy = {"version_policy": {"specific": {"versions": [1, 2]}}}
        await server.load("m", config={**await server.config("m"), **policy})
        assert (await answer(server, "m"), await answer(server, "m", version=1)) == (20, 10)


async def test_new_files_replace_the_old_however_soon_they_come():
    async with Server() as server:
        for value in range(20):
            await server.load("m", files=constant_files(value))
            assert await answer(server, "m") == value


async def test_files_take_their_config_from_the_keyword_too():
    async with Server() as server:
        await server.load("m", files=constant_files(1))
        config = await server.config("m")
        for value in 2, 3:
            source = constant_files(value)["1/model.py"].encode()
            await server.load("m", config=config, files={"1/model.py": memoryview(source)})
            await server.load("m")
            assert await answer(server, "m") == value


async def test_files_that_fail_to_load_leave_the_former_ones_and_nothing_else():
    async with Server() as server:
        await server.load("m", files=constant_files(1))
        before = set(server._engine.scratch.iterdir())
        for name in "m", "other":
            with pytest.raises(TritonError, match="SyntaxError"):
                await server.load(name, files=constant_files("("))
        assert set(server._engine.scratch.iterdir()) == before
        await server.load("m")
        assert await answer(server, "m") == 1
        await server.unload("m")
        assert not await server.index()
        assert not list(server._engine.scratch.rglob("model.py"))


async def test_an_ensemble_can_use_a_model_from_memory():
    async with Server() as server:
        await server.load("step", files=constant_files(7))
        await server.load("whole", files={"config.pbtxt": pipeline_config("step")})
        assert await answer(server, "whole") == 7


async def test_code_and_files_replace_each_other_under_one_name():
    async with Server(models=[passes("m")]) as server:
        await server.load("m", files=constant_files(7))
        assert await answer(server, "m") == 7
        await server.load(passes("m"))
        assert await answer(server, "m") == 2


async def test_a_file_cannot_be_put_outside_its_model_or_under_an_impossible_name(tmp_path):
    outside = str(tmp_path / "escaped")
    names = [outside, f"../../..{outside}", "1/../../x", "", "1//x", "1/", ".", "a\0b", "\ud800", 3]
    async with Server() as server:
        for name in [*names, "x" * 300, "a/" * 5000 + "b", "config.pbtxt/x"]:
            with pytest.raises(InvalidArgumentError, match="files"):
                await server.load("m", files=constant_files(1) | {name: b"data"})
        with pytest.raises(InvalidArgumentError, match="files"):
            await server.load("m", files={"1/model.py": 5})
        assert not await server.index()
    assert not (tmp_path / "escaped").exists()


async def test_files_never_hide_a_repositorys_model(server):
    with pytest.raises(AlreadyExistsError, match="another name"):
        await server.load("echo", files=constant_files(1))


async def test_unloading_with_dependents_spares_shared_steps_and_those_asked_for(tmp_path):
    for name in "own", "shared", "asked":
        write_constant(tmp_path, name, 1)
        write_model(tmp_path, f"over_{name}", pipeline_config(name))
    write_model(tmp_path, "top", pipeline_config("over_own"))
    write_model(tmp_path, "also_shared", pipeline_config("shared"))
    async with Server(tmp_path) as server:
        await server.load("asked")
        for name in "top", "over_shared", "over_asked":
            await server.unload(name, dependents=True)
        assert server.models == ["also_shared", "asked", "shared"]
        await server.unload("also_shared")
        assert server.models == ["asked", "shared"]


async def test_an_ensemble_made_in_code_brings_its_steps_and_takes_them_away():
    steps = [passes("first", "x", "h"), passes("second", "h", "y")]
    both = ensemble("both", steps, inputs={"x": Spec("int32")}, outputs={"y": Spec("int32")})
    async with Server(models=[both]) as server:
        assert await answer(server, "both") == 3
        await server.unload("both", dependents=True)
        assert server.models == []


async def test_a_load_raises_the_class_of_error_that_the_model_did():
    class Picky:
        def __init__(self):
            raise UnsupportedError("not on this machine")

        def __call__(self): ...

    with pytest.raises(UnsupportedError, match="not on this machine"):
        await Server(models=[model(inputs={"x": Spec("int32")}, outputs={})(Picky)]).start()


@pytest.mark.one_loop
async def test_a_close_waits_for_a_replaced_model_that_the_index_no_longer_lists(serve, probe):
    async with serve(metrics=False, close_timeout=0) as server:
        engine = server._engine
        deaf = server.infer("echo", {"x": [1.0]}, parameters={"mode": "hold_deaf"})
        held = asyncio.create_task(deaf)
        await eventually(lambda: probe.holding)
        await server.load("echo", config={**await server.config("echo"), "max_batch_size": 2})
    with pytest.raises(TritonError, match="closed"):
        await held
    assert not engine.stopped.done()
    probe.let_go()
    await asyncio.wrap_future(engine.stopped)


async def test_an_ensemble_survives_a_failed_reload_of_its_step(tmp_path):
    write_constant(tmp_path, "step", 1)
    write_model(tmp_path, "whole", pipeline_config("step"))
    async with Server(tmp_path) as server:
        with pytest.raises(TritonError):
            await server.load(
                "step", config={**await server.config("step"), "default_model_filename": "no.py"}
            )
        assert await answer(server, "whole") == 1


@pytest.mark.parametrize("stand_in", ["a config", "code"])
async def test_going_back_to_an_unchanged_folder_refuses_no_request(tmp_path, stand_in):
    folder = write_constant(tmp_path, "m", 1, initialize="__import__('time').sleep(0.05)")
    dates = [path.stat().st_mtime_ns for path in folder.glob("*")]
    async with Server(tmp_path) as server:
        if stand_in == "code":
            one = Spec("int32", (1,))
            await server.load(model(name="m", inputs={"x": one}, outputs={"y": one})(_seven))
        else:
            marked = {"parameters": {"mark": {"string_value": "given"}}}
            await server.load("m", config={**await server.config("m"), **marked})
        loading = asyncio.create_task(server.load("m"))
        while not loading.done():
            assert await answer(server, "m") in (1, 7)
        await loading
        assert await answer(server, "m") == 1
        assert not (await server.config("m"))["parameters"]
    assert [path.stat().st_mtime_ns for path in folder.glob("*")] == dates


def _seven(x):
    return {"y": [7]}
