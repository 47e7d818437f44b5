"""Cancels a route whose client has gone, but only while it waits for a model.

Cancelling it anywhere else could cut a payment or a database write in half, in a route that has
nothing to do with inference.
"""

import asyncio
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .exchange import GONE

_WAITING_MODULES = {"asynctriton._native", "asynctriton.mapping", "asynctriton.sequence"}
_current: ContextVar[_Visit | None] = ContextVar("visit", default=None)


class CancelOnDisconnect:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        if scope["type"] != "http" or task is None:
            return await self._app(scope, receive, send)
        visit = _Visit(task, send)
        watcher = asyncio.create_task(visit.watch(receive))
        try:
            with _current.set(visit):
                await self._app(scope, visit.receive, visit.send)
        except asyncio.CancelledError:
            if not (visit.was_cancelled and task.uncancel() == 0):
                raise
            if not visit.has_started:  # For the access log, and for middleware that expects one.
                await send({"type": "http.response.start", "status": GONE, "headers": []})
                await send({"type": "http.response.body", "body": b""})
        finally:
            watcher.cancel()


class _Visit:
    def __init__(self, task: asyncio.Task[object], send: Send) -> None:
        self._task = task
        self._send = send
        self._messages: asyncio.Queue[Message | Exception] = asyncio.Queue(1)
        self._is_answered = False
        self.has_started = False
        self.was_cancelled = False

    async def receive(self) -> Message:
        try:
            message = await self._messages.get()
        except asyncio.QueueShutDown:
            return {"type": "http.disconnect"}
        if isinstance(message, Exception):
            raise message
        return message

    async def send(self, message: Message) -> None:
        self.has_started = True
        self._is_answered = message["type"] != "http.response.start" and not message.get(
            "more_body"
        )
        await self._send(message)

    async def watch(self, receive: Receive) -> None:
        try:
            while (message := await receive())["type"] != "http.disconnect":
                await self._messages.put(message)
        except Exception as error:  # From outer middleware, such as a limit on the body.
            await self._messages.put(error)
            return
        finally:
            self._messages.shutdown()
        # Once the answer is sent, what still runs is background work that the app wants done.
        pause = 0.005
        while not self._is_answered:
            if self._waits_for_model():
                self.was_cancelled = self._task.cancel()
                return
            await asyncio.sleep(pause := min(2 * pause, 0.25))

    def _waits_for_model(self) -> bool:
        return _is_in_triton(self._task) or any(
            task.get_context().get(_current) is self
            and _is_in_triton(task)
            and _leads_to(asyncio.capture_call_graph(task, limit=0), self._task)
            for task in asyncio.all_tasks()
        )


def _is_in_triton(task: asyncio.Task[object]) -> bool:
    # asyncio has no public name for the future that a task waits on. anyio relies on this one too.
    waiter = getattr(task, "_fut_waiter", None)
    graph = asyncio.capture_call_graph(task)
    innermost = [it.frame.f_globals.get("__name__") for it in graph.call_stack[:1]] if graph else []
    return not _WAITING_MODULES.isdisjoint([type(waiter).__module__, *innermost])


def _leads_to(graph: asyncio.FutureCallGraph | None, task: asyncio.Task[object]) -> bool:
    """Whether `task` awaits this one, through any gathers and task groups."""
    return graph is not None and (
        graph.future is task or any(_leads_to(each, task) for each in graph.awaited_by)
    )
