"""Semantic search and a streaming chat, in one FastAPI app.

    pip install ".[web,llm]" fastapi
    uvicorn --app-dir examples/web_app app:app

EMBEDDER and GENERATOR, in the environment, name other models: a hub id or a folder.
"""

import json
import os
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from asynctriton import Server
from asynctriton.text import embedder, generator
from asynctriton.web import EventStream, attach

HERE = Path(__file__).parent
DOCUMENTS = (HERE.parent / "sentences.txt").read_text("utf-8").splitlines()
EMBEDDER = os.environ.get("EMBEDDER", "Xenova/all-MiniLM-L6-v2")
GENERATOR = os.environ.get("GENERATOR", "HuggingFaceTB/SmolLM2-135M-Instruct")


@asynccontextmanager
async def index_documents(app):
    response = await server.infer("embed", {"text": DOCUMENTS})
    yield {"vectors": response["embedding"]}


app = FastAPI(lifespan=index_documents)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])
models = [embedder(EMBEDDER, name="embed"), generator(GENERATOR, name="chat")]
server = attach(app, Server(models=models))


@app.get("/search")
async def search(request: Request, q: Annotated[str, Query(max_length=1000)]):
    response = await server.infer("embed", {"text": [q]})
    cosines = request.state.vectors @ response["embedding"][0]
    return [{"text": DOCUMENTS[i], "cosine": float(cosines[i])} for i in cosines.argsort()[:-6:-1]]


class Message(BaseModel):
    role: Literal["user", "assistant"]
    content: str


class Conversation(BaseModel):
    messages: list[Message] = Field(min_length=1)


@app.post("/chat")
async def chat(conversation: Conversation):
    messages = json.dumps(conversation.model_dump()["messages"])
    return EventStream(
        server.stream("chat", {"messages": messages}, parameters={"max_tokens": 256})
    )


app.mount("/", StaticFiles(directory=HERE / "static", html=True))
