"""The peers of `llm.py`. Each reads its jobs as JSON and prints the seconds that they took.

They run in a process of their own, since transformers needs an older `tokenizers` than ours.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def load_transformers(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2)
    return model


def transformers_generate(jobs, concurrency, folder):
    import torch

    model = load_transformers(folder)
    start = time.perf_counter()
    for group in batched(jobs, concurrency, strict=False):
        width = max(len(ids) for ids, _ in group)
        tokens = torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in group])
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in group])
        longest = max(length for _, length in group)
        output = model.generate(tokens, attention_mask=mask, max_new_tokens=longest)
        assert output.shape[1] == width + longest
    return time.perf_counter() - start


def transformers_continuous(jobs, concurrency, folder):
    from transformers import ContinuousBatchingConfig

    config = ContinuousBatchingConfig(
        page_size=32, num_blocks=512, max_batch_tokens=128, max_requests_per_batch=concurrency
    )
    model = load_transformers(folder)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        start = time.perf_counter()
        for ids, length in jobs:
            manager.add_request(ids, max_new_tokens=length, eos_token_id=-1)
        made = sum(len(manager.get_result(timeout=600).generated_tokens) for _ in jobs)
        assert made == sum(length for _, length in jobs)
        return time.perf_counter() - start


def llama_cpp(jobs, concurrency, program, gguf):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(job):
        ids, length = job
        body = {"prompt": ids, "n_predict": length, "ignore_eos": True, "temperature": 0}
        body |= {"cache_prompt": False, "samplers": ["top_k"], "top_k": 1}
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            assert json.load(reply)["tokens_predicted"] == length

    longest = max(len(ids) + length for ids, length in jobs) + 2
    # Its fastest settings here. They leave its KV cache at 16 bits, where ours has 32.
    command = f"--host 127.0.0.1 --port {port} --offline --no-ui --cache-ram 0 -kvu -fa on"
    command += f" -t {os.process_cpu_count()} -np {concurrency} -c {concurrency * longest}"
    with subprocess.Popen(
        [program, "-m", gguf, *command.split()], stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(300):
                try:
                    complete(([1, 2, 3], 2))
                    break
                except OSError:
                    time.sleep(0.1)
            start = time.perf_counter()
            with ThreadPoolExecutor(concurrency) as pool:
                list(pool.map(complete, jobs))
            return time.perf_counter() - start
        finally:
            server.terminate()


if __name__ == "__main__":
    peer, *arguments = sys.argv[1:]
    jobs, concurrency = json.load(sys.stdin)
    print(globals()[peer](jobs, concurrency, *arguments))
