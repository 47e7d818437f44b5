"""`Server`'s methods that ask about it and its models."""

from ctypes import byref, c_bool, c_int64, c_uint32

from .base import ServerBase
from .errors import NotFoundError, UnavailableError, check_number
from .metrics.text import metrics_text
from .reports import IndexEntry, ModelConfig, ModelMetadata, ModelStatistics, ServerMetadata

_BATCH_FIRST_DIM = 2
_DECOUPLED = 2


class Inspection(ServerBase):
    async def is_live(self) -> bool:
        """Whether the core is running. It is false before the start and from the close on."""
        try:
            engine = self._started()
            return bool(
                await self._use(engine.library.query, "ServerIsLive", c_bool, engine.server)
            )
        except UnavailableError:
            return False

    async def is_ready(self, model: str | None = None, version: int | None = None) -> bool:
        """Whether the model takes requests; without one, whether every model that should does."""
        try:
            repository = self._started().repository
            if model is None:
                return await self._use(repository.are_all_ready)
            return await self._use(
                repository.catalog.is_ready, model, self._version(model, version)
            )
        except UnavailableError, NotFoundError:
            return False

    async def metadata(self) -> ServerMetadata:
        return await self._use(self._started().metadata)

    async def model_metadata(self, model: str, version: int | None = None) -> ModelMetadata:
        engine = self._started()
        which = engine.server, model, c_int64(self._version(model, version))

        def flags(function: str) -> int:
            engine.library.call(function, *which, byref(result := c_uint32()), None)
            return result.value

        return await self._use(
            lambda: ModelMetadata.from_json(
                engine.library.json("ServerModelMetadata", *which),
                batches=bool(flags("ServerModelBatchProperties") & _BATCH_FIRST_DIM),
                decoupled=bool(flags("ServerModelTransactionProperties") & _DECOUPLED),
            )
        )

    async def config(self, model: str, version: int | None = None) -> ModelConfig:
        config = self._started().repository.catalog.config
        return ModelConfig.from_json(await self._use(config, model, self._version(model, version)))

    async def statistics(
        self, model: str | None = None, version: int | None = None
    ) -> list[ModelStatistics]:
        """An entry for each loaded version of the model, or of every model."""
        read = self._started().repository.catalog.statistics
        entries = await self._use(
            read, model, -1 if model is None else self._version(model, version)
        )
        return [ModelStatistics.from_json(entry) for entry in entries]

    async def index(self) -> list[IndexEntry]:
        """Every model of every repository and those made in code, loaded or not, by version."""
        entries = await self._use(self._started().repository.folders.index)
        return [IndexEntry.from_json(entry) for entry in entries]

    async def metrics(self) -> str:
        """Triton's metrics, the pool's, the requests in flight and your own, as Prometheus text."""
        return await self._use(metrics_text, self._started())

    def _version(self, model: str, version: int | None) -> int:
        """Triton's number for a version that is loaded."""
        route = self._dispatcher.route_to(model)
        if version is None:
            return -1
        check_number("version", version)
        return route.version(version).version
