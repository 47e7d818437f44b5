import asyncio
import builtins
import os
import subprocess
import threading
from dataclasses import fields

import pytest
from api.models import X, answer, pipeline_config, write_constant
from support import ROOT, compile_backend, probe_config, run_python, write_model

from asynctriton import (
    HostPolicy,
    InvalidArgumentError,
    NotFoundError,
    Options,
    Server,
    Spec,
    TritonError,
    UnsupportedError,
    model,
)
from asynctriton.core.library import open_library
from asynctriton.options import ServerOptions

pytestmark = pytest.mark.one_loop
SCALARS = {"inputs": {"x": Spec("int32")}, "outputs": {"y": Spec("int32")}}
WRONG = [
    ("server_id", 5),
    ("server_id", "a\0"),
    ("library", 5),
    ("startup_models", "echo"),
    ("startup_models", ["a/b"]),
    ("watch", -1),
    ("watch", "yes"),
    ("load_threads", 0),
    ("load_threads", 2**32),
    ("load_retries", 1.5),
    ("namespacing", "false"),
    ("config_name", "../x"),
    ("backend_config", {"a": "b"}),
    ("backend_config", {"a": {"b": [1]}}),
    ("repository_agent_directory", "/no/such/folder"),
    ("rate_limiter", "on"),
    ("resources", {"a": 1}),
    ("host_policies", {"cpu": {"numa-node": 0}}),
    ("host_policies", {"cpu": HostPolicy(cpu_cores=[10**9])}),
    ("host_policies", {"cpu": HostPolicy(numa_node=64)}),
    ("triton_pinned_pool", -1),
    ("triton_cuda_pool", {-1: 1}),
    ("triton_cuda_pool", 5),
    ("cuda_virtual_address_space", {0: "1G"}),
    ("gpu_load_limit", {0: 1.5}),
    ("min_compute_capability", float("nan")),
    ("buffer_threads", -1),
    ("latency_summaries", {1.5: 0.1}),
    ("metrics_interval", 0),
    ("log_level", "LOUD"),
]


@pytest.mark.parametrize(("name", "value"), WRONG)
def test_a_wrong_value_is_refused_before_the_start(name, value):
    with pytest.raises(InvalidArgumentError, match=f"{name}|NUL"):
        Server(**{name: value})


def test_a_wrong_name_is_refused_with_the_nearest():
    with pytest.raises(TypeError, match="did you mean 'load_threads'"):
        Server(load_thread=2)


def test_every_option_is_a_typed_keyword_and_has_a_row_in_the_docs():
    assert ServerOptions.__annotations__ == {each.name: each.type for each in fields(Options)}
    page = (ROOT / "docs/options.md").read_text()
    assert not [each.name for each in fields(Options) if f"\n| `{each.name}` |" not in page]


async def test_an_option_of_a_newer_core_names_the_release_it_needs():
    async with Server() as server:
        if not (await server.metadata()).version.startswith("2.51."):
            pytest.skip("this core has every option")
    with pytest.raises(UnsupportedError, match=r"latency_histograms needs Triton 2\.52"):
        await Server(latency_histograms=True).start()
    async with Server() as server:
        assert await server.is_live()


async def test_options_for_gpus_reach_the_core(caplog):
    options = {
        "triton_cuda_pool": {1: 4096},
        "cuda_virtual_address_space": {0: 1 << 30},
        "gpu_load_limit": {0: 0.5},
        "min_compute_capability": 7.5,
        "peer_access": True,
        "triton_pinned_pool": 8192,
    }
    async with Server(log_level="INFO", **options):
        rows = {" ".join(line.replace("|", " ").split()) for line in caplog.text.splitlines()}
    assert {
        "cuda_memory_pool_byte_size{1} 4096",
        "min_supported_compute_capability 7.5",
        "pinned_memory_pool_byte_size 8192",
    } <= rows


async def test_only_the_startup_models_are_loaded(serve):
    async with serve(startup_models=["flow"]) as server:
        assert server.models == ["flow"] and await server.is_ready()
    with pytest.raises(NotFoundError, match="did you mean 'flow'"):
        await serve(startup_models=["flwo"]).start()


@pytest.mark.parametrize("strict", [True, False])
async def test_a_skipped_model_is_logged_and_counts_against_readiness(
    serve, repository, caplog, strict
):
    write_model(repository, "broken", probe_config())
    async with serve(skip_failed_models=True, strict_readiness=strict) as server:
        assert server.models == ["echo", "flow"] and "'broken' is left out" in caplog.text
        assert await server.is_ready() is not strict
        await server.unload("broken")
        assert await server.is_ready()


@pytest.fixture
def shared(monkeypatch):
    """A dict that model.py files reach as `shared`."""
    monkeypatch.setattr(builtins, "shared", {}, raising=False)
    return builtins.shared


async def test_models_load_together_up_to_the_thread_count(tmp_path, shared):
    groups = []
    shared["meet"] = threading.Barrier(3, lambda: groups.append(len(shared["begun"])), timeout=10)
    shared["begun"] = []
    for index in range(6):
        write_constant(
            tmp_path, f"m{index}", 1, initialize="shared['begun'].append(1); shared['meet'].wait()"
        )
    async with Server(tmp_path, load_threads=3) as server:
        assert len(server.models) == 6 and groups == [3, 6]


async def test_a_failed_load_is_retried(tmp_path, shared):
    shared["divisors"] = [1, 0, 0]
    write_constant(tmp_path, "flaky", 5, initialize="1 / shared['divisors'].pop()")
    async with Server(tmp_path, load_retries=2) as server:
        assert await answer(server, "flaky") == 5


async def test_a_named_config_is_used_where_there_is_one(serve, repository):
    (repository / "echo/configs").mkdir()
    (repository / "echo/configs/big.pbtxt").write_text(probe_config(batch=64))
    async with serve(config_name="big") as server:
        assert [server.signature(name).max_batch_size for name in server.models] == [64, 0]


async def test_without_auto_complete_a_model_needs_its_config(tmp_path):
    (write_constant(tmp_path, "m", 1) / "config.pbtxt").unlink()
    with pytest.raises(TritonError, match=r"config\.pbtxt"):
        await Server(tmp_path, auto_complete_config=False).start()


async def test_with_namespaces_each_ensemble_runs_its_own_repositorys_step(tmp_path):
    for value, name in enumerate("ab"):
        write_constant(tmp_path / name, "step", value)
        write_model(tmp_path / name, name, pipeline_config("step"))
    async with Server([tmp_path / "a", tmp_path / "b"], namespacing=True) as server:
        assert (await answer(server, "a"), await answer(server, "b")) == (0, 1)
        assert server.models == ["a", "b"] and await server.is_ready()
        assert len(await server.statistics()) == 2
        with pytest.raises(UnsupportedError, match="fixed"):
            await server.unload("a")


async def test_a_backend_gets_its_own_settings_and_those_for_all(tmp_path):
    (source := tmp_path / "teller.c").write_text("""
        #include <stddef.h>
        void *TRITONSERVER_ErrorNew(int, const char *);
        void *TRITONBACKEND_BackendConfig(void *, void **);
        void *TRITONSERVER_MessageSerializeToJson(void *, const char **, size_t *);
        void *TRITONBACKEND_ModelInstanceExecute(void) { return 0; }
        void *TRITONBACKEND_Initialize(void *backend) {
          void *message; const char *text; size_t size;
          TRITONBACKEND_BackendConfig(backend, &message);
          TRITONSERVER_MessageSerializeToJson(message, &text, &size);
          return TRITONSERVER_ErrorNew(3, text);
        }""")
    compile_backend(source, tmp_path)
    write_model(tmp_path / "models", "m", probe_config().replace("probe", "teller"))
    settings = {"teller": {"fast": True}, "": {"threads": 3}, "other": {"secret": 1}}
    with pytest.raises(TritonError, match='"fast":"true"') as told:
        await Server(
            tmp_path / "models", backend_directory=tmp_path, backend_config=settings
        ).start()
    assert '"threads":"3"' in str(told.value) and "secret" not in str(told.value)


async def test_a_repository_agent_can_refuse_a_load(serve, repository, tmp_path):
    (folder := tmp_path / "agents/doorman").mkdir(parents=True)
    source = """
        void *TRITONSERVER_ErrorNew(int, const char *);
        void *TRITONREPOAGENT_ModelAction(void *agent, void *model, int action) {
          return action ? 0 : TRITONSERVER_ErrorNew(3, "the doorman says no");
        }"""
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-xnone",
        "-Wl,--no-as-needed",
        open_library().path,
    ]
    subprocess.run(
        [*command, "-o", folder / "libtritonrepoagent_doorman.so"],
        input=source,
        text=True,
        check=True,
    )
    agents = 'model_repository_agents { agents { name: "doorman" } }'
    write_model(repository, "guarded", probe_config(extra=agents))
    with pytest.raises(TritonError, match="the doorman says no"):
        await serve(repository_agent_directory=folder.parent).start()


@pytest.mark.parametrize(("resources", "most"), [({"slot": 1}, 1), ({"slot": 2}, 2)])
async def test_the_rate_limiter_runs_as_many_instances_as_there_are_resources(resources, most):
    running, seen = [], []
    limiter = {"resources": [{"name": "slot", "count": 1}]}
    groups = [{"kind": "KIND_CPU", "count": 3, "rate_limiter": limiter}]

    @model(**SCALARS, config={"instance_group": groups})
    def slow(x):
        running.append(x)
        threading.Event().wait(0.05)
        seen.append(len(running))
        running.pop()
        return {"y": x}

    async with Server(models=[slow], rate_limiter="execution_count", resources=resources) as server:
        await asyncio.gather(*(server.infer("slow", X) for _ in range(6)))
    assert max(seen) == most


async def test_a_host_policy_binds_instances_to_cores():
    core = max(os.sched_getaffinity(0))
    cores = model(name="cores", inputs={"x": Spec("int32")}, outputs={"y": Spec("int32", (-1,))})(
        lambda x: {"y": list(os.sched_getaffinity(0))}
    )
    async with Server(
        models=[cores], host_policies={"cpu": HostPolicy(cpu_cores=[core])}
    ) as server:
        assert list((await server.infer("cores", X))["y"]) == [core]


def test_options_that_outlast_a_server_work_for_the_next_one_too():
    result = run_python("""
        import asyncio
        from asynctriton import Server

        cpu_metrics = {"cpu_metrics": True, "metrics_interval": 0.01}

        async def main():
            for _ in range(2):
                async with Server(buffer_threads=2, **cpu_metrics) as server:
                    await asyncio.sleep(0.03)
                    print("\\nnv_cpu_memory_total_bytes " in await server.metrics())
                await asyncio.sleep(0.03)

        asyncio.run(main())
    """)
    assert (result.stdout, result.stderr, result.returncode) == ("True\nTrue\n", "", 0)
