"""The servers that benchmarks/web.py times: PEER=NAME python web_peers.py PORT [NUMBER]."""

import asyncio
import os
import sys

import numpy as np
import orjson
import uvicorn

from asynctriton import Server, Spec, model

PEER = os.environ.get("PEER")
HOST = "127.0.0.1"
MINILM = "Xenova/all-MiniLM-L6-v2"
FLOATS = Spec("float32", (-1,))


@model(
    inputs={"IN": FLOATS}, outputs={"OUT": FLOATS}, max_batch_size=int(os.environ.get("BATCH", 0))
)
def nothing(IN):
    return {"OUT": IN}


class MiniLM:
    """The same graph and tokenizer as ours, padded to the longest text of a batch."""

    def __init__(self, threads=0):
        import onnxruntime
        from tokenizers import Truncation

        from asynctriton.text.source import fetch, read_tokenizer

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        folder = fetch(MINILM, ["onnx/model.onnx", "tokenizer.json"])
        self.session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)
        tokenizer = read_tokenizer(folder)
        tokenizer.truncation = Truncation(256)
        self.tokenizer = tokenizer.compile()

    def __call__(self, texts):
        rows = [self.tokenizer.encode(text).ids for text in texts]
        ids, mask, types = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        sums = (self.session.run(None, feed)[0] * mask[..., None].astype(np.float32)).sum(axis=1)
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return [{"data": [{"embedding": vector}]} for vector in vectors.tolist()]


def on_uvicorn(app, port):
    quiet = {"access_log": False, "proxy_headers": False, "server_header": False}
    uvicorn.run(app, host=HOST, port=port, http="httptools", loop="uvloop", **quiet)


def run_fastapi(port, threads):
    from fastapi import FastAPI

    app, embed = FastAPI(), MiniLM(threads)

    @app.post("/v1/embeddings")
    async def embeddings(body: dict) -> dict:
        return (await asyncio.to_thread(embed, [body["input"]]))[0]

    on_uvicorn(app, port)


def bare_app(answer):
    """The least ASGI app that reads the request's JSON and writes a tensor back."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            pieces = [await receive()]
            while pieces[-1]["more_body"]:
                pieces.append(await receive())
            given = orjson.loads(b"".join([each["body"] for each in pieces]))["inputs"][0]
            output = given | {"name": "OUT", "data": await answer(given)}
            body = orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    return app


async def echo(given):
    return given["data"]


def run_bare(port):
    on_uvicorn(bare_app(echo), port)


def run_bare_infer(port):
    server = Server(models=[nothing])

    async def infer(given):
        array = np.array(given["data"], np.float32).reshape(given["shape"])
        return (await server.infer("nothing", {"IN": array}))["OUT"].ravel()

    handle = bare_app(infer)

    async def app(scope, receive, send):
        await (server.start() if scope["type"] == "lifespan" else handle(scope, receive, send))

    on_uvicorn(app, port)


def our_app():
    from asynctriton.web import App

    return App(Server(models=[nothing]))


def run_granian(port):
    """Our app on the other HTTP server that we weighed."""
    from granian import Granian

    Granian("web_peers:our_app", HOST, port, interface="asgi", loop="uvloop", factory=True).serve()


# Both peers pickle their classes by name, for their worker processes.
if PEER == "mosec":
    import mosec

    class MosecWorker(mosec.Worker):
        def __init__(self):
            self.embed = MiniLM()

        def forward(self, data):
            if self.max_batch_size == 1:
                return self.embed([data["input"]])[0]
            return self.embed([each["input"] for each in data])

    def run_mosec(port, batch):
        sys.argv[1:] = [f"--address={HOST}", f"--port={port}", "--timeout=30000"]
        server = mosec.Server()
        server.append_worker(
            MosecWorker, max_batch_size=batch, max_wait_time=1, route="/v1/embeddings"
        )
        server.run()


if PEER == "litserve":
    import litserve

    class LitApi(litserve.LitAPI):
        def setup(self, device):
            self.embed = MiniLM()

        def decode_request(self, request):
            return request["input"]

        def predict(self, texts):
            return self.embed([texts])[0] if self.max_batch_size == 1 else self.embed(texts)

    def run_litserve(port, batch):
        api = LitApi(batch, 0.001 * (batch > 1), api_path="/v1/embeddings")
        server = litserve.LitServer(api, accelerator="cpu")
        server.run(HOST, port, log_level="warning", generate_client_file=False)


if __name__ == "__main__":
    globals()[f"run_{PEER}"](*map(int, sys.argv[1:]))
