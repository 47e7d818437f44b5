"""The embedder on tiny models of every layout, against plain numpy."""

import json
import pickle
import threading

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from parts.graphs import write_graph

from asynctriton import InvalidArgumentError, NotFoundError, Server, TritonError, UnavailableError
from asynctriton.text import embedder, recipe
from asynctriton.text.embedding import group_by_length

pytestmark = pytest.mark.one_loop
WORDS = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "d"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)
GRAPH = """g (int64[N, L] input_ids, int32[N, L] attention_mask) => (float[N, L, 4] tokens)
    { tokens = Gather(table, input_ids) }"""
TEXTS = ["a b c", "", "d", "c c a b d d a", "b a"]


def write(folder, files=(), *, pooling=None, modules=(), graph=GRAPH, specials=True):
    """A model whose vector for a token is that token's row of TABLE."""
    write_graph(folder / "onnx/model.onnx", graph, {"table": TABLE})
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    described = json.loads(tokenizer.to_str())
    if specials:
        ends = {"cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
        described["post_processor"] = {"type": "BertProcessing"} | ends
    files = {"tokenizer.json": described, "config.json": {"hidden_size": 4}} | dict(files)
    if pooling is not None:
        paths = ["0_Transformer", "1_Pooling", *modules]
        files["1_Pooling/config.json"] = pooling
        files["modules.json"] = [{"path": each, "type": f"st.{each[2:]}"} for each in paths]
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content), "utf-8-sig")
    return folder


def rows(text):
    return TABLE[[1, *map(WORDS.index, text.split()), 2]]


def unit(vector):
    return vector / np.linalg.norm(vector)


async def check(model, expected, texts=TEXTS):
    async with Server(models=[model]) as server:
        response = await server.infer(model.name, {"text": texts})
    np.testing.assert_allclose(response["embedding"], [*map(expected, texts)], atol=1e-6)
    assert model.outputs["embedding"].shape in [(-1,), response["embedding"].shape[1:]]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({}, lambda t: t.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda t: t[0]),
        ({"pooling_mode_max_tokens": True}, lambda t: t.max(0)),
        ({"pooling_mode": "lasttoken"}, lambda t: t[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda t: t.sum(0) / len(t) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda t: np.repeat(t, range(1, len(t) + 1), 0).mean(0)),
        ({"pooling_mode": ["mean", "cls"]}, lambda t: np.r_[t.mean(0), t[0]]),
    ],
)
async def test_the_pooling_is_the_one_that_the_files_name(tmp_path, pooling, pool, threads):
    model = embedder(write(tmp_path, pooling=pooling), threads=threads)
    await check(model, lambda text: pool(rows(text)))


async def test_dense_layers_normalisation_and_a_kept_width_apply_in_order(tmp_path):
    files = {
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "config_sentence_transformers.json": {"truncate_dim": 5},
    }
    write(tmp_path, files, pooling={}, modules=["2_Dense", "3_Normalize"])
    weights = {"linear.weight": TABLE, "linear.bias": TABLE[:, 0].copy()}
    safetensors.numpy.save_file(weights, tmp_path / "2_Dense/model.safetensors")
    model = pickle.loads(pickle.dumps(embedder(tmp_path)))
    await check(model, lambda text: unit(np.tanh(TABLE @ rows(text).mean(0) + TABLE[:, 0]))[:5])


@pytest.mark.parametrize(("included", "start"), [(True, 0), (False, 3)])
async def test_the_default_prompt_goes_first_and_may_be_left_unpooled(tmp_path, included, start):
    prompts = {"prompts": {"query": "d d "}, "default_prompt_name": "query"}
    files = {"config_sentence_transformers.json": prompts}
    write(tmp_path, files, pooling={"include_prompt": included})
    await check(embedder(tmp_path), lambda text: rows(f"d d {text}")[start:].mean(0))
    await check(embedder(tmp_path, prompt=""), lambda text: rows(text).mean(0))


@pytest.mark.parametrize(
    ("files", "options", "kept"),
    [
        ({"sentence_bert_config.json": {"max_seq_length": 4}}, {}, "a b"),
        ({"tokenizer_config.json": {"model_max_length": 4, "truncation_side": "left"}}, {}, "c d"),
        (
            {
                "tokenizer_config.json": {"model_max_length": 1e30},
                "config.json": {"max_position_embeddings": 3},
            },
            {},
            "a",
        ),
        ({"sentence_bert_config.json": {"max_seq_length": 4}}, {"max_tokens": 3}, "a"),
    ],
)
async def test_long_text_is_cut_where_the_files_say(tmp_path, files, options, kept):
    gap = " " * 50_000
    texts = ["a b c d", "a b " + "c d " * 100_000, f"{gap}a{gap}b c{gap}d{gap}"]
    model = embedder(write(tmp_path, files, pooling={}), **options)
    await check(model, lambda _: rows(kept).mean(0), texts)


async def test_text_is_lowered_if_the_files_ask(tmp_path):
    write(tmp_path, {"sentence_bert_config.json": {"do_lower_case": True}}, pooling={})
    await check(embedder(tmp_path), lambda _: rows("a b").mean(0), ["A B"])


async def test_a_text_with_no_tokens_gets_zeros(tmp_path):
    model = embedder(write(tmp_path, pooling={}, modules=["2_Normalize"], specials=False))
    for texts in [""], ["", ""], ["", "a"]:
        await check(model, lambda text: unit(TABLE[3]) if text else np.zeros(4), texts)


async def test_without_modules_it_is_the_graphs_pooling_or_else_the_mean(tmp_path, caplog):
    await check(embedder(write(tmp_path)), lambda text: unit(rows(text).mean(0)))
    assert "no modules.json" in caplog.text
    pooled = """g (int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] position_ids)
        => (float[N, L, 4] tokens, float[N, 4] sentence_embedding) <int64 one = {1}> {
        tokens = Gather(table, position_ids) sentence_embedding = Gather<axis = 1>(tokens, one) }"""
    await check(embedder(write(tmp_path, graph=pooled)), lambda _: unit(TABLE[1]), TEXTS[:3])
    await check(embedder(tmp_path, pooling="cls"), lambda _: unit(TABLE[0]), TEXTS[:3])


async def test_an_export_takes_its_pooling_from_the_model_that_it_names(tmp_path, monkeypatch):
    hub = {
        "some/export": write(tmp_path / "a", {"config.json": {"_name_or_path": "the/original"}}),
        "the/original": write(tmp_path / "b", pooling={"pooling_mode": "max"}),
    }

    def fetch(source, patterns):
        if source not in hub:
            raise UnavailableError("the hub is down")
        return hub[source]

    monkeypatch.setattr(recipe, "fetch", fetch)
    await check(embedder("some/export"), lambda text: rows(text).max(0))
    del hub["the/original"]
    with pytest.raises(UnavailableError, match=r"pooling=.*the hub is down"):
        embedder("some/export")
    hub[tmp_path / "a"] = tmp_path / "a"
    embedder(tmp_path / "a")  # A folder asks nothing of the hub.


async def test_unloading_ends_the_lanes_threads(tmp_path):
    model = embedder(write(tmp_path, pooling={}), threads=3)
    await check(model, lambda text: rows(text).mean(0), 40 * TEXTS)
    assert not [each for each in threading.enumerate() if "embedder" in each.name]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=60), st.integers(1, 600))
def test_groups_hold_every_row_once_and_keep_to_the_budget(lengths, budget):
    groups = group_by_length(lengths, budget)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    for group in groups:
        longest = lengths[group[-1]]
        assert longest == max(lengths[row] for row in group)
        assert len(group) == 1 or len(group) * longest <= budget


def test_a_long_text_does_not_pad_short_ones():
    assert sorted(group_by_length([9, 256, 10, 8], 4096)) == [[1], [3, 0, 2]]


async def test_what_cannot_be_served_says_why(tmp_path):
    with pytest.raises(NotFoundError, match=r"no onnx/model\.onnx or model\.onnx: export it"):
        embedder(tmp_path)
    write(tmp_path, {"config.json": {"max_position_embeddings": 8}}, pooling={})
    with pytest.raises(InvalidArgumentError, match="got 'median'"):
        embedder(tmp_path, pooling="median")
    with pytest.raises(InvalidArgumentError, match="the model takes 8"):
        embedder(tmp_path, max_tokens=9)
    with pytest.raises(TritonError, match="can't run the LSTM module"):
        embedder(write(tmp_path, pooling={}, modules=["2_LSTM"]))
    write(tmp_path, pooling={}, graph=GRAPH.replace("attention_mask", "past"))
    with pytest.raises(TritonError, match=r"takes \['input_ids', 'past'\]"):
        await Server(models=[embedder(tmp_path)]).start()


async def test_a_quantised_model_gives_a_text_the_same_vector_in_any_batch(tmp_path):
    graph = GRAPH.replace(
        "tokens = Gather(table, input_ids)",
        """exact = Gather(table, input_ids) q, scale, zero = DynamicQuantizeLinear(exact)
        tokens = DequantizeLinear(q, scale, zero)""",
    )
    model = embedder(write(tmp_path, pooling={}, graph=graph), threads=1)
    async with Server(models=[model]) as server:
        together = await server.infer(model.name, {"text": TEXTS})
        for text, vector in zip(TEXTS, together["embedding"], strict=True):
            alone = await server.infer(model.name, {"text": [text]})
            np.testing.assert_array_equal(alone["embedding"][0], vector)
