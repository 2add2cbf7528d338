"""One listed model, through all its loads and unloads."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from forerun.config.room import ALONE, Room
from forerun.engine.idle import note_busy
from forerun.errors import ForerunError, ModelError
from forerun.server.errors import ApiError
from forerun.server.logs import loading_progress, memory_in_use
from forerun.server.metrics import ModelMetrics
from forerun.server.models.base import Model
from forerun.server.settings import ModelConfig

if TYPE_CHECKING:
    from forerun.server.models.memory import SharedMemory

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
"""How long a failed load stands. Clients retry at once, and each try could put other models out."""


class Claim(NamedTuple):
    """A load's wish for memory. Its thread waits until that is `granted`."""

    size: int
    time: float
    granted: Future[None]


class _Abandoned(BaseException):
    """Ends a load that no request waits for any more, before another model leaves for it."""


class Slot:
    """Only the event loop changes it, and calls `on_change` when a load or an unload has got further."""

    def __init__(
        self, config: ModelConfig, metrics: ModelMetrics, kinds: Sequence[type[Model]], on_change: Callable[[], None]
    ) -> None:
        self.config, self.name, self.metrics = config, config.names[0], metrics
        self._kinds, self._on_change = kinds, on_change
        self.kind: type[Model] | None = None
        """None while the model's files cannot be read."""
        self.max_model_len = config.engine.max_model_len
        self.memory: SharedMemory | None = None
        """The budget that it is under, if any."""
        self.state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
        self.model: Model | None = None
        self.claim: Claim | None = None
        self.size = 0
        """The bytes that it has of the budget."""
        self.users = 0
        self.last_used = 0.0
        self.waiting: list[asyncio.Future[Model]] = []
        self._failure, self._retry_at = "", 0.0
        self._prepared: object = None
        self._unloading: threading.Thread | None = None

    def prepare(self) -> None:
        """See `Model.prepare`. A fault is left for the model's own requests to meet."""
        try:
            self._prepared = self._find_kind().prepare(self.config.engine)
        except Exception as error:
            self._explain(error)

    def load_now(self, limit: int | None) -> None:
        """On the caller's thread, before the event loop runs."""
        room = ALONE if limit is None else Room(limit, reserve=partial(_require_fit, limit=limit))
        self._take(self._load(room))

    def start_loading(self, limit: int, shared: bool) -> None:
        if time.monotonic() < self._retry_at:
            self.refuse_waiting(self._load_error())
            return
        loop = asyncio.get_running_loop()

        def reserve(size: int) -> None:
            _require_fit(size, limit)
            claim = Claim(size, time.monotonic(), Future())
            self._report(loop, lambda: setattr(self, "claim", claim))
            claim.granted.result()

        def load() -> None:
            try:
                model = self._load(Room(limit, shared, reserve))
                self._report(loop, lambda: self._take(model))
                return
            except _Abandoned:
                failure = None
            except BaseException as error:  # such as the panic of a library in Rust
                failure = self._explain(error)
            self._free_memory()
            self._report(loop, lambda: self._fail(failure) if failure else self._empty())

        self.state = "loading"
        threading.Thread(target=load, name="forerun-load", daemon=True).start()

    def grant_claim(self) -> None:
        assert self.claim
        self.size = self.metrics.reserved_bytes = self.claim.size
        self.claim.granted.set_result(None)
        self.claim = None

    def abandon_claim(self) -> None:
        if self.claim:
            self.claim.granted.set_exception(_Abandoned())
            self.claim = None

    def admit_waiting(self) -> None:
        while self.model and self.waiting:
            self.waiting.pop(0).set_result(self.model)
            self.users += 1

    def refuse_waiting(self, error: ApiError) -> None:
        while self.waiting:
            self.waiting.pop(0).set_exception(error)

    def start_unloading(self, reason: str) -> None:
        assert self.model and not self.users
        loop, models = asyncio.get_running_loop(), [self.model]

        def unload() -> None:
            try:
                models.pop().close()  # Nothing may refer to it afterwards.
                self._free_memory()
                logger.info("Unloaded %s %s, which leaves %s.", self.name, reason, memory_in_use())
            finally:
                self._report(loop, self._empty)

        self.state, self.model, self.metrics.loaded = "unloading", None, False
        self._unloading = threading.Thread(target=unload, name="forerun-unload", daemon=True)
        self._unloading.start()

    def close(self) -> None:
        """After the event loop has ended. A load that is under way ends with the process."""
        self.abandon_claim()
        if self._unloading:
            self._unloading.join()
        if self.model:
            self.model.close()

    def _find_kind(self) -> type[Model]:
        self.kind = next(kind for kind in self._kinds if kind.claims(self.config.engine))
        return self.kind

    def _load(self, room: Room) -> Model:
        note_busy(True)  # Other models stop learning meanwhile, as they do for a request.
        try:
            with loading_progress(self.name):
                return self._find_kind()(self.config, self.metrics, room)
        finally:
            note_busy(False)

    def _take(self, model: Model) -> None:
        """Those who waited get the model even if another wants its room already, or two could take turns in vain."""
        self.state, self.model, self.max_model_len = "loaded", model, model.max_model_len
        self.last_used = time.monotonic()
        self.metrics.loaded = True
        self.metrics.loads += 1
        self.admit_waiting()

    def _fail(self, failure: str) -> None:
        self._failure, self._retry_at = failure, time.monotonic() + _RETRY_SECONDS
        self.refuse_waiting(self._load_error())
        self._empty()

    def _empty(self) -> None:
        self.state = "unloaded"
        self.size = self.metrics.reserved_bytes = 0

    def _load_error(self) -> ApiError:
        return ApiError(503, self._failure, param="model", code="model_not_loaded")

    def _explain(self, error: BaseException) -> str:
        is_expected = isinstance(error, ForerunError | OSError)
        cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
        message = f"The model {self.name!r} cannot be loaded. {cause}"
        logger.error("%s", message, exc_info=None if is_expected else error)
        return message

    def _free_memory(self) -> None:
        from forerun.ops.host_memory import trim_heap  # `ops` imports torch

        gc.collect()
        if self.memory:
            self.memory.platform.release_memory()
        trim_heap()

    def _report(self, loop: asyncio.AbstractEventLoop, change: Callable[[], None]) -> None:
        def apply() -> None:
            change()
            self._on_change()

        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(apply)


def _require_fit(size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(
            f"It does not fit: it needs {size / 1e9:.2f} GB, but only {limit / 1e9:.2f} GB of memory may be used. "
            "Raise --memory-gb, close other programs, or choose a smaller model."
        )
