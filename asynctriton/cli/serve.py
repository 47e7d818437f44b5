"""Serve models over HTTP, to Triton's clients and OpenAI's.

KServe v2 is under /v2, OpenAI's API under /v1, and Prometheus metrics at /metrics.

  asynctriton serve models/
  asynctriton serve app:classify --port 9000
  asynctriton serve --embedder Xenova/all-MiniLM-L6-v2

Ctrl-C or SIGTERM lets running requests finish, and exits with 0. A second one does not wait.
"""

import argparse
import asyncio
import gc
import ipaddress
import logging
import os
import sys
from urllib.parse import urlsplit

from asynctriton.cli.models import ModelSources, add_model_arguments

KEY_VARIABLE = "ASYNCTRITON_API_KEY"
_MIB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)

    add = parser.add_argument_group("access").add_argument
    add("--host", default="127.0.0.1", help="the address to bind (default: %(default)s)")
    add("--port", metavar="N", type=int, default=8000, help="0 takes a free one (default: 8000)")
    add(
        "--api-key",
        metavar="KEY",
        help=f"require 'Authorization: Bearer KEY'. ${KEY_VARIABLE} does the same, unseen by ps",
    )
    add(
        "--allow-host",
        metavar="NAME",
        action="append",
        default=[],
        help="a name that clients call this server by, besides localhost and IP addresses",
    )
    add(
        "--allow-origin",
        metavar="ORIGIN",
        action="append",
        default=[],
        help="let a web page call this server, such as https://app.example",
    )
    add("--allow-loading", action="store_true", help="let clients load and unload these models")

    add = parser.add_argument_group("limits").add_argument
    for flag, metavar, kind, default, purpose in [
        ("--max-body", "MIB", int, 64, "the size of a request, also decompressed and as tensors"),
        ("--max-requests", "N", int, 1024, "requests served at once; further ones get 503"),
        ("--client-timeout", "SECONDS", float, 30, "how long a client may stall"),
        ("--shutdown-timeout", "SECONDS", float, 10, "how long running requests get at the end"),
    ]:
        add(
            flag,
            metavar=metavar,
            type=kind,
            default=default,
            help=f"{purpose} (default: {default})",
        )


def run(arguments: argparse.Namespace) -> int:
    from asynctriton.web import App, serve  # noqa: I001 (First, since it names a missing extra.)
    from asynctriton.web.greeting import greeting
    import uvloop

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    app = App(
        ModelSources.from_arguments(arguments).server(close_timeout=arguments.shutdown_timeout),
        api_key=key,
        allowed_hosts=[arguments.host, *arguments.allow_host],
        allowed_origins=arguments.allow_origin,
        allow_loading=arguments.allow_loading,
        max_body_size=arguments.max_body * _MIB,
        max_requests=arguments.max_requests,
        client_timeout=arguments.client_timeout,
    )

    async def announce(url: str) -> None:
        gc.freeze()  # Collections need not walk the modules and models again.
        print(await greeting(app.server, url, KEY_VARIABLE if key else None), flush=True)
        if arguments.api_key:
            print(f"  with {KEY_VARIABLE} set to your key", flush=True)
        if not (key or ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback):
            print("Anyone who can reach this port can use it: see --api-key.", file=sys.stderr)

    serving = serve(app, arguments.host, arguments.port, on_ready=announce)
    asyncio.run(serving, loop_factory=uvloop.new_event_loop)
    return 0
