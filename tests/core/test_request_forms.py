import numpy as np
import pytest
from support import probe_config, write_model

from asynctriton import (
    Chunks,
    InvalidArgumentError,
    PerHostPolicy,
    Raw,
    SequenceStep,
    Server,
    Spec,
    Step,
    current_context,
    ensemble,
    model,
)


@pytest.fixture
def repository(repository):
    write_model(repository, "grid", probe_config(batch=4, x=("INT16", [-1, 2])))
    write_model(repository, "text", probe_config(s=("STRING", [-1])))
    return repository


async def test_chunks_are_joined_along_the_first_axis(server):
    rows = np.arange(12, dtype=np.int16).reshape(3, 2, 2)
    response = await server.infer("grid", {"x": Chunks([rows[:1], rows[:0], rows[1:].tolist()])})
    np.testing.assert_array_equal(response["x_out"], rows, strict=True)
    response = await server.infer("text", {"s": Chunks([["a"], ["bc", ""]])})
    assert response.texts("s_out") == ["a", "bc", ""]


async def test_our_backend_reads_chunks_too():
    tensors = {"inputs": {"x": Spec("int8", (3,))}, "outputs": {"y": Spec("int8", (3,))}}
    async with Server(models=[model(name="f", **tensors)(lambda x: {"y": x})]) as server:
        assert (await server.infer("f", {"x": Chunks([[1], [2, 3]])}))["y"].tolist() == [1, 2, 3]


async def test_raw_bytes_take_the_models_shape(server):
    response = await server.infer("grid", {"x": Raw(np.int16([1, 2, 3, 4]).tobytes())})
    assert response["x_out"].tolist() == [[[1, 2], [3, 4]]]
    assert (await server.infer("text", {"s": Raw(b"\xff\0")}))["s_out"].tolist() == [b"\xff\0"]


async def test_an_instance_reads_the_copy_for_its_host_policy(server):
    for policy, expected in ("cpu", 2), ("other", 1):
        response = await server.infer("echo", {"x": PerHostPolicy([1], {policy: [2]})})
        assert response["x_out"] == expected


@pytest.mark.parametrize(
    ("form", "says"),
    [
        (Raw(b"123456"), "raw bytes don't make shape"),
        (Chunks([]), "expected a list of chunks"),
        (Chunks([1]), r"shape \(\) doesn't go with"),
        (Chunks([[[[1, 2]]], [[[1, 2], [3, 4]]]]), r"shape \(1, 2, 2\) doesn't go with"),
        (Chunks([[[[1, 2]]]] * 5), "1 to 4 rows"),
        (Chunks([Chunks([])]), "can't be nested"),
        (PerHostPolicy([[[1, 2]]], {"cpu": [[[1, 2]]] * 2}), "doesn't go with"),
    ],
)
async def test_a_wrong_form_is_named(server, form, says):
    with pytest.raises(InvalidArgumentError, match=f"input 'x' of model 'grid'.*{says}"):
        await server.infer("grid", {"x": form})


async def test_top_k_has_the_models_labels_also_through_an_ensemble(server, repository):
    config = probe_config(batch=2).replace('"x_out"', '"x_out" label_filename: "labels.txt"')
    (write_model(repository, "pets", config) / "labels.txt").write_text("cat\n\nbird\n")
    await server.load("pets")
    scores = Spec("float32", (-1,))
    step = Step("pets", inputs={"x": "x"}, outputs={"x_out": "x_out"})
    await server.load(
        ensemble("zoo", [step], inputs={"x": scores}, outputs={"x_out": scores}, max_batch_size=2)
    )
    for name in "pets", "zoo":
        await server.infer(name, {"x": [[1]]})
        response = await server.infer(name, {"x": [[1, 2, 3, 0], [5, np.nan, 0, 5]]})
        assert response.top_k("x_out", 2) == [
            [(3, 2, "bird"), (2, 1, None)],
            [(5, 0, "cat"), (5, 3, None)],
        ]


async def test_a_caller_may_manage_a_sequence_itself():
    @model(inputs={"x": Spec("int64")}, outputs={"y": Spec("int64")}, stateful=True)
    def total(x):
        state = current_context().state
        state["sum"] = state.get("sum", 0) + x
        return {"y": state["sum"]}

    async with Server(models=[total]) as server:
        steps = (
            SequenceStep("a", start=True),
            SequenceStep(7, start=True),
            SequenceStep("a", end=True),
        )
        assert [(await server.infer("total", {"x": 2}, sequence=each))["y"] for each in steps] == [
            2,
            2,
            4,
        ]
        with pytest.raises(InvalidArgumentError, match="START flag"):
            await server.infer("total", {"x": 2}, sequence=SequenceStep("a"))
