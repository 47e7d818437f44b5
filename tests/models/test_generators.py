import asyncio
import itertools

import numpy as np
import pytest
from support import eventually

from asynctriton import InternalError, Server, Spec, UnavailableError, current_context, model

TENSORS = {"inputs": {"n": Spec("int64")}, "outputs": {"i": Spec("int64", (-1,))}}


@pytest.fixture(params=["plain", "async"])
def flavour(request):
    """Makes a model named `g` of a generator, or of its async twin."""

    def make(generator, **options):
        async def twin(n):
            items = generator(n)
            try:
                for item in items:
                    yield item
            finally:
                items.close()

        return model(name="g", **TENSORS, **options)(
            twin if request.param == "async" else generator
        )

    return make


class Counter:
    """Counts to n, or for ever, through one reused buffer."""

    def __init__(self, width=1):
        self.made, self.closed, self.buffer = {}, [], np.zeros(width, np.int64)

    def count(self, n):
        try:
            for i in range(n) if n >= 0 else itertools.count():
                self.made[int(n)] = self.buffer[:] = i
                yield {"i": self.buffer}
        finally:
            self.closed.append(int(n))


async def read(server, n):
    return [int(each["i"][0]) async for each in server.stream("g", {"n": n})]


@pytest.mark.parametrize("instances", [1, 3])
async def test_streams_interleave_and_keep_their_order(flavour, instances):
    def count(n):
        for i in range(n):
            yield {"i": [i]}

    async with Server(models=[flavour(count, instances=instances)]) as server:
        lengths = range(0, 400, 20)
        assert await asyncio.gather(*(read(server, n) for n in lengths)) == [
            [*range(n)] for n in lengths
        ]


async def test_an_error_comes_after_the_items_before_it(flavour):
    def fragile(n):
        yield {"i": [0]}
        if n:
            raise ValueError("worn out")
        yield {"i": "not a number"}

    async with Server(models=[flavour(fragile)]) as server:
        for n, says in (1, "worn out"), (0, "output 'i' of model 'g'"):
            stream = server.stream("g", {"n": n})
            assert (await anext(stream))["i"] == 0
            with pytest.raises(InternalError, match=says):
                await anext(stream)


async def test_a_cancelled_generator_is_closed(flavour):
    counter = Counter()
    async with Server(models=[flavour(counter.count)]) as server:
        async for _ in server.stream("g", {"n": -1}):
            break
        await eventually(lambda: counter.closed == [-1])


async def test_an_unread_stream_pauses_its_own_generator_and_no_other(flavour):
    counter = Counter(width=1024)
    async with (
        Server(models=[flavour(counter.count)], stream_buffer=100_000) as server,
        server.stream("g", {"n": -1}) as unread,
    ):
        assert await read(server, 200) == [*range(200)]
        assert 5 < counter.made[-1] < 12
        assert [(await anext(unread))["i"][-1] for _ in range(100)] == [*range(100)]
    assert counter.closed == [200, -1]


@pytest.mark.parametrize("end", ["unload", "close"])
async def test_a_paused_generator_ends_with_an_error_at_the_deadline(flavour, end):
    counter = Counter(width=1024)
    async with Server(models=[flavour(counter.count)], stream_buffer=50_000) as server:
        await anext(stream := server.stream("g", {"n": -1}))
        await (server.unload("g", timeout=0.02) if end == "unload" else server.aclose(0.02))
        assert counter.closed == [-1]
        with pytest.raises(UnavailableError, match="before the request finished"):
            async for _ in stream:
                pass


async def test_each_generator_has_its_own_context(flavour):
    def tagged(n):
        for i in range(3):
            current_context().set_response_parameters(id=current_context().requests[0].id)
            yield {"i": [i]}
        current_context().set_response_parameters(done=True)

    async def tags(id):
        return [each.parameters async for each in server.stream("g", {"n": 0}, request_id=id)]

    async with Server(models=[flavour(tagged)]) as server:
        assert await asyncio.gather(tags("a"), tags("b")) == [
            [{"id": id}] * 3 + [{"done": True}] for id in "ab"
        ]
