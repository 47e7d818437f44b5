import asyncio
import shutil

import pytest
from api.models import answer, write_constant
from support import eventually

from asynctriton import NotFoundError, Server

pytestmark = pytest.mark.one_loop
OFTEN = 0.02


async def until_it_answers(server, name, value):
    """Also checks that no request fails meanwhile."""
    async with asyncio.timeout(10):
        while await answer(server, name) != value:
            await asyncio.sleep(0.001)


async def a_few_looks(server, repository):
    """Returns once the watcher has dealt with everything done so far."""
    marker = write_constant(repository, "zzz", 0)
    await eventually(lambda: "zzz" in server.models)
    shutil.rmtree(marker)
    await eventually(lambda: "zzz" not in server.models)


async def test_an_edited_model_is_reloaded_and_no_request_fails(tmp_path):
    write_constant(tmp_path, "m", 1)
    async with Server(tmp_path, watch=OFTEN) as server:
        write_constant(tmp_path, "m", 2)
        await until_it_answers(server, "m", 2)


async def test_versions_come_and_go_with_their_folders(tmp_path):
    folder = write_constant(tmp_path, "m", 1)
    async with Server(tmp_path, watch=OFTEN) as server:
        write_constant(tmp_path, "m", 2, version=2)
        await until_it_answers(server, "m", 2)
        shutil.rmtree(folder / "2")
        await until_it_answers(server, "m", 1)


async def test_a_broken_edit_is_logged_once_and_the_old_model_serves_on(tmp_path, caplog):
    write_constant(tmp_path, "m", 1)
    async with Server(tmp_path, watch=OFTEN) as server:
        write_constant(tmp_path, "m", "(")
        await a_few_looks(server, tmp_path)
        assert caplog.text.count("could not be loaded") == 1
        assert await answer(server, "m") == 1
        write_constant(tmp_path, "m", 3)
        await until_it_answers(server, "m", 3)


async def test_a_link_that_is_turned_back_to_an_older_release_is_followed(tmp_path):
    old = write_constant(tmp_path, "old", 1)
    await asyncio.sleep(0.02)
    new = write_constant(tmp_path, "new", 2)
    (repository := tmp_path / "models").mkdir()
    (repository / "m").symlink_to(new)
    async with Server(repository, watch=OFTEN) as server:
        (tmp_path / "link").symlink_to(old)
        (tmp_path / "link").replace(repository / "m")
        await a_few_looks(server, repository)
        assert await answer(server, "m") == 1


async def test_what_editors_and_python_leave_behind_reloads_nothing(tmp_path):
    folder = write_constant(tmp_path, "m", 1)
    async with Server(tmp_path, watch=OFTEN) as server:
        await answer(server, "m")
        (folder / "1/.model.py.swp").touch()
        (folder / "1/__pycache__").mkdir(exist_ok=True)
        await a_few_looks(server, tmp_path)
        assert (await server.statistics("m"))[0].success.count == 1


async def test_an_edit_does_not_bring_back_a_model_that_was_unloaded(tmp_path):
    write_constant(tmp_path, "m", 1)
    async with Server(tmp_path, watch=OFTEN) as server:
        await server.unload("m")
        write_constant(tmp_path, "m", 2)
        await a_few_looks(server, tmp_path)
        with pytest.raises(NotFoundError):
            await answer(server, "m")


async def test_an_edit_keeps_the_config_that_was_given(tmp_path):
    write_constant(tmp_path, "m", 1)
    async with Server(tmp_path, watch=OFTEN) as server:
        await server.load("m", config={**await server.config("m"), "metric_tags": {"a": "b"}})
        await asyncio.sleep(0.02)
        write_constant(tmp_path, "m", 2)
        await until_it_answers(server, "m", 2)
        assert (await server.config("m"))["metric_tags"] == {"a": "b"}
