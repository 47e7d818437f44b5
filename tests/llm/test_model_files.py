"""Model folders as people have them: sharded, edited, incomplete or of another architecture."""

import json

import numpy as np
import pytest
from llm import tiny_models
from support import run_python

from asynctriton import InvalidArgumentError, Server, TritonError
from asynctriton.text import generator

pytestmark = pytest.mark.one_loop
CHAT = {"messages": json.dumps([{"role": "user", "content": "Hi"}])}


async def answer(folder, inputs=CHAT):
    async with Server(models=[model := generator(folder, threads=1)]) as server:
        stream = server.stream(model.name, inputs, parameters={"max_tokens": 8})
        return "".join([response.text("text") async for response in stream])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


async def test_shards_other_float_types_and_files_saved_on_windows_give_the_same_text(tmp_path):
    clean = await answer(tiny_models.write(tmp_path / "clean", dtype=np.float32))
    assert await answer(tiny_models.write(tmp_path / "half", dtype=np.float16, shards=3)) == clean
    windows = tiny_models.write(tmp_path / "my modèl", dtype=np.float32)
    edit(windows / "tokenizer_config.json", chat_template="superseded by the file")
    (windows / "chat_template.jinja").write_text(tiny_models.TEMPLATE)
    for path in [*windows.glob("*.json"), *windows.glob("*.jinja")]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert await answer(f"{windows}/") == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LM"),
        ({"architectures": ["LlamaForTokenClassification"]}, "ForTokenClass"),
        ({"model_type": "gemma"}, "gemma"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"head_dim": 20}, "heads of width 20"),
        ({"num_hidden_layers": 3}, "weights lack model.layers.2"),
        ({"intermediate_size": 80}, r"\(96, 64\), but config.json implies"),
    ],
)
async def test_a_model_that_cannot_run_is_refused_by_name_at_load(tmp_path, changes, message):
    edit(tiny_models.write(tmp_path) / "config.json", **changes)
    with pytest.raises(TritonError, match=message):
        await Server(models=[generator(tmp_path)]).start()


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
async def test_a_file_that_is_cut_short_or_missing_is_named(tmp_path, file):
    path = tiny_models.write(tmp_path) / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(TritonError, match=f"{file} is"):
        await answer(tmp_path)
    path.unlink()
    with pytest.raises(TritonError, match=f"has no {file}"):
        await answer(tmp_path)


async def test_a_folder_that_does_not_exist_is_named(tmp_path):
    for source in tmp_path / "absent", str(tmp_path / "absent"):
        with pytest.raises(TritonError, match=r"no folder.*absent"):
            await answer(source)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
async def test_a_template_is_sandboxed_and_its_refusal_reaches_the_caller(
    tmp_path, template, message
):
    edit(tiny_models.write(tmp_path) / "tokenizer_config.json", chat_template=template)
    with pytest.raises(InvalidArgumentError, match=message):
        await answer(tmp_path)


async def test_a_template_has_the_helpers_that_transformers_gives_it(tmp_path):
    template = (
        "{% for m in messages %}{%- generation -%}{{ ['é<'] | tojson }}{% endgeneration %}\n"
        "{% break %}{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}"
    )
    config = tiny_models.write(tmp_path) / "tokenizer_config.json"
    edit(config, chat_template=[{"name": "default", "template": template}])
    assert await answer(tmp_path) == await answer(tmp_path, {"prompt": '["é<"]%True'})


def test_a_missing_dependency_names_the_extra():
    result = run_python(
        "import sys; sys.modules['jinja2'] = None; from asynctriton.text import generator"
    )
    assert "'llm' extra" in result.stderr
