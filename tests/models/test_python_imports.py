"""Each model.py has the modules of its own folder, and no other model's."""

import asyncio
import json
import os
import sys
import time
import types

import pytest
from python_folders import answering, write_python

from asynctriton import Server, TritonError

pytestmark = pytest.mark.one_loop
PICKLED = r"b'chelper\nNAME\n.'"
WAYS = {
    "statement": "import helper; name = helper.NAME",
    "from": "from helper import NAME as name",
    "relative": "from .helper import NAME as name",
    "package": "import kit.part; name = kit.part.NAME",
    "alias": "import kit.part as part; name = part.NAME",
    "through_a_helper": "from kit import late; name = late()",
    "namespace": "from loose.part import NAME as name",
    "model_folder": "from above import NAME as name",
    "sys_path": "sys.path.append(pb.get_model_dir() + '/lib'); from deep import NAME as name",
    "import_module": "import importlib; name = importlib.import_module('kit.part').NAME",
    "pickle": f"import pickle; name = pickle.loads({PICKLED})",
    "thread": "from kit import late; name = asyncio.run(asyncio.to_thread(late))",
}


def write_with_helpers(repository, name, statements):
    methods = f"def execute(self, requests):\n    {statements}\n    return [text(name)]"
    folder = write_python(repository, name, methods)
    for file in "1/helper", "1/kit/part", "1/loose/part", "1/lib/deep", "above":
        (path := folder / f"{file}.py").parent.mkdir(exist_ok=True)
        path.write_text(f"NAME = {name!r}")
    (folder / "1/kit/__init__.py").write_text("def late():\n import helper\n return helper.NAME")


async def ask(server, model):
    return json.loads((await server.infer(model, {"x": [1]})).text("y"))


@pytest.mark.parametrize("way", WAYS)
async def test_two_models_keep_their_own_helpers_of_one_name(tmp_path, way, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in "ab":
        write_with_helpers(tmp_path, name, WAYS[way])
    async with Server(tmp_path) as server:
        assert [await ask(server, name) for name in "abab"] == list("abab")
        await server.unload("a")
        assert await ask(server, "b") == "b"
    assert not {"helper", "kit", "kit.part", "loose", "deep", "above"} & sys.modules.keys()


async def test_a_helper_and_the_programs_module_of_that_name_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", own := types.ModuleType("helper"))
    write_with_helpers(tmp_path, "a", WAYS["statement"])
    async with Server(tmp_path) as server:
        assert await ask(server, "a") == "a"
    assert sys.modules["helper"] is own


async def test_a_data_folder_hides_no_library_and_a_file_no_standard_module(tmp_path):
    execute = answering("text([np.__version__, json.__name__])")
    folder = write_python(tmp_path, "a", execute, files={"json.py": "raise ValueError"})
    (folder / "1/numpy").mkdir()
    async with Server(tmp_path) as server:
        assert await ask(server, "a") == [sys.modules["numpy"].__version__, "json"]


async def test_instances_do_not_share_module_globals(tmp_path):
    methods = """
        def initialize(self, args):
            import helper
            helper.owners.append(self)
        def execute(self, requests): return [text(len(__import__("helper").owners))]
    """
    files = {"helper.py": "owners = []"}
    write_python(tmp_path, "a", methods, "instance_group { count: 3 }", files=files)
    async with Server(tmp_path) as server:
        assert await asyncio.gather(*(ask(server, "a") for _ in range(9))) == [1] * 9


async def test_a_reload_sees_an_edited_helper(tmp_path):
    write_with_helpers(tmp_path, "a", WAYS["statement"])
    async with Server(tmp_path) as server:
        assert await ask(server, "a") == "a"
        (tmp_path / "a/1/helper.py").write_text("NAME = 'b'")
        await server.load("a")
        assert await ask(server, "a") == "b"


async def test_a_reload_sees_a_new_helper_that_left_its_folders_time_alone(tmp_path):
    folder = write_python(tmp_path, "a", answering("text(__import__('late').NAME)")) / "1"
    async with Server(tmp_path) as server:
        with pytest.raises(TritonError, match="late"):
            await ask(server, "a")
        times = folder.stat()
        (folder / "late.py").write_text("NAME = 'b'")
        os.utime(folder, ns=(times.st_atime_ns, times.st_mtime_ns))
        await server.load("a")
        assert await ask(server, "a") == "b"
    assert not [path for path in sys.path_importer_cache if path.startswith(str(tmp_path))]


async def test_models_that_load_together_do_not_race_over_the_import_caches(tmp_path, monkeypatch):
    # `importlib.invalidate_caches` would have each thread pause, and then delete the same entry.
    slow = types.SimpleNamespace(invalidate_caches=lambda: time.sleep(0.1))
    finders = sys.path_importer_cache | {"/slow": slow, "/absent": None}
    monkeypatch.setattr(sys, "path_importer_cache", finders)
    for name in "abcd":
        write_with_helpers(tmp_path, name, WAYS["statement"])
    async with Server(tmp_path) as server:
        assert [await ask(server, name) for name in "abcd"] == list("abcd")
