"""Chat with a language model in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves.

python examples/chat.py [HUB_ID or FOLDER]
"""

import argparse
import asyncio
import json

from asynctriton import InvalidArgumentError, Server
from asynctriton.text import generator


async def answer(server, messages):
    inputs = {"messages": json.dumps(messages)}
    reply = {"role": "assistant", "content": ""}
    messages.append(reply)
    async for response in server.stream("chat", inputs):
        piece = response.text("text")
        reply["content"] += piece
        print(piece, end="", flush=True)


def chat(runner, server):
    messages = []
    while True:
        try:
            question = input("\n> ")
        except EOFError, KeyboardInterrupt:
            return
        messages.append({"role": "user", "content": question})
        try:
            runner.run(answer(server, messages))
        except KeyboardInterrupt:  # The runner has cancelled the task, and with it the request.
            print(" [stopped]", end="")
        except InvalidArgumentError as error:
            print(f"{error}. Starting a new conversation.", end="")
            messages.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Chat with a language model.")
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    server = Server(models=[generator(parser.parse_args().source, name="chat")])
    with asyncio.Runner() as runner:
        runner.run(server.start())
        try:
            chat(runner, server)
        finally:
            runner.run(server.aclose())
