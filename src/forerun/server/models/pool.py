"""Gives each request its model. Models load on demand, and leave when they are idle or another needs the room."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self, TypeVar

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.server.errors import ApiError
from forerun.server.generation import Generations
from forerun.server.metrics import Metrics
from forerun.server.models.base import Model
from forerun.server.models.slot import Slot
from forerun.server.settings import ModelConfig, ServerConfig
from forerun.server.streaming import until_disconnect

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 300.0
_HOLDS = "forerun.holds"

_Kind = TypeVar("_Kind", bound=Model)


class Models:
    """The models that the operator listed, and no others. Once it is entered, only the event loop uses it."""

    def __init__(self, server: ServerConfig, listed: Sequence[ModelConfig], kinds: Sequence[type[Model]]) -> None:
        self.server = server
        self.metrics = Metrics()
        self.slots = [Slot(config, self.metrics.add_model(config.names[0]), kinds, self.settle) for config in listed]
        self.generations = Generations(self.places)
        self._by_name = {name: slot for slot in self.slots for name in slot.config.names}
        self._is_shared = len(listed) > 1
        stays = listed[0].idle_timeout is None or listed[0].idle_timeout < 0
        self.permanent = self.slots[0] if stays and not self._is_shared else None
        """A server's only model, which loads at the start and stays."""
        self._displaced: set[Slot] = set()
        """Those that must leave for another's room. They finish their requests, and new ones wait."""

    def __enter__(self) -> Self:
        if self.permanent and not (self.server.memory_gb or self.server.memory_share):
            self.permanent.load_now(limit=None)
            return self
        for slot in self.slots:
            logger.info("Reading the config and the tokenizer of %s.", slot.name)
            slot.prepare()
        self._share_memory()
        if self.permanent:
            self.permanent.load_now(self._capacity(self.permanent))
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as closing:
            for slot in self.slots:
                closing.callback(slot.close)

    def find(self, name: str | None, kind: type[Model] = Model) -> Slot:
        """A request that names no model gets the first of its route's kind."""
        if not name:
            return next((slot for slot in self.slots if slot.kind and issubclass(slot.kind, kind)), self.slots[0])
        if name not in self._by_name:
            served = ", ".join(map(repr, self._by_name))
            message = f"This server has no model called {name[:200]!r}. It has {served}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return self._by_name[name]

    async def hold(self, name: str | None, kind: type[_Kind], http: Request) -> _Kind:
        """The model, loaded if need be. It stays until the response to `http` has been sent."""
        slot = self.find(name, kind)
        _require_kind(slot, kind)
        granted: asyncio.Future[Model] = asyncio.get_running_loop().create_future()
        http.scope[_HOLDS].callback(self._release, slot, granted)
        slot.waiting.append(granted)
        self.settle()
        if not granted.done():
            with self.generations.place():
                leaving = asyncio.create_task(until_disconnect(http.receive))
                try:
                    await asyncio.wait((granted, leaving), return_when=asyncio.FIRST_COMPLETED)
                finally:
                    leaving.cancel()
            if not granted.done():
                raise ApiError(400, "The connection closed before the model had loaded.")
        model = granted.result()
        _require_kind(slot, kind)
        assert isinstance(model, kind)
        return model

    def places(self) -> int:
        """How many samples may be running or waiting."""
        return self.server.max_queued_requests + sum(slot.model.max_num_seqs for slot in self.slots if slot.model)

    def fail_all(self, error: ApiError) -> None:
        """End every request, whether it runs or waits."""
        self.generations.fail_all(error)
        for slot in self.slots:
            slot.refuse_waiting(error)

    def settle(self) -> None:
        """Take each model's next step. It is called after every change, and a few times a second."""
        if self.permanent:
            self.permanent.admit_waiting()
            return
        self._displaced.clear()
        for memory in {slot.memory for slot in self.slots if slot.claim}:
            self._make_room([slot for slot in self.slots if slot.memory is memory])
        for slot in self.slots:
            if slot.state == "unloaded" and slot.waiting:
                slot.start_loading(self._capacity(slot), self._is_shared)
            elif slot.model and (reason := self._why_leave(slot, slot.model)):
                if not slot.users:
                    slot.start_unloading(reason)
            else:
                slot.admit_waiting()

    def _make_room(self, slots: list[Slot]) -> None:
        """Go through one device's claims, oldest first. A later one passes only if that takes nothing from them."""
        from forerun.server.models.memory import choose_leavers

        claims = sorted(((slot.claim, slot) for slot in slots if slot.claim), key=lambda pair: pair[0].time)
        capacity = max(self._capacity(slots[0]), *(claim.size for claim, _ in claims))  # Each fitted when it began.
        free = capacity - sum(slot.size for slot in slots)
        free_soon = free + sum(slot.size for slot in slots if slot.state == "unloading")
        for claim, slot in claims:
            if not slot.waiting:
                slot.abandon_claim()
                continue
            staying = [each for each in slots if each.size and each.state != "unloading"]
            staying = sorted((each for each in staying if each not in self._displaced), key=_readiness_to_leave)
            if (leavers := choose_leavers(staying, claim.size - free_soon)) is None:
                return
            self._displaced.update(leavers)
            free_soon += sum(each.size for each in leavers) - claim.size
            if claim.size <= free:
                free -= claim.size
                slot.grant_claim()

    def _why_leave(self, slot: Slot, model: Model) -> str | None:
        if model.failure:
            return "after its failure"
        if slot in self._displaced:
            return "to make room"
        if slot.users or slot.waiting or model.is_learning:
            slot.last_used = time.monotonic()
            return None
        timeout = _IDLE_SECONDS if slot.config.idle_timeout is None else slot.config.idle_timeout
        return f"after {timeout:g} idle seconds" if 0 <= timeout <= time.monotonic() - slot.last_used else None

    def _release(self, slot: Slot, granted: asyncio.Future[Model]) -> None:
        if not granted.done():
            slot.waiting.remove(granted)
        elif not granted.exception():
            slot.users -= 1
            slot.last_used = time.monotonic()
        self.settle()

    def _share_memory(self) -> None:
        from forerun.ops.devices import device_for, platform_of  # A lone model's errors do not wait for torch.
        from forerun.server.models.memory import SharedMemory

        memories: dict[object, SharedMemory] = {}
        for slot in self.slots:
            device = device_for(slot.config.engine.backend, slot.config.engine.device)
            if device not in memories:
                memory = memories[device] = SharedMemory(platform_of(device), self.server)
                sizes = memory.budget / 1e9, memory.own / 1e9
                logger.info("The budget on %s is %.2f GB, of which the server itself has %.2f.", device, *sizes)
            slot.memory = memories[device]

    def _capacity(self, slot: Slot) -> int:
        assert slot.memory
        return slot.memory.capacity(sum(each.size for each in self.slots if each.memory is slot.memory))


def _readiness_to_leave(slot: Slot) -> tuple[bool, bool, float]:
    """Idle models go first, then those that only learn, then those in use; among equals, the longest unused."""
    return bool(slot.users or not slot.model), bool(slot.model and slot.model.is_learning), slot.last_used


def _require_kind(slot: Slot, kind: type[Model]) -> None:
    if slot.kind and not issubclass(slot.kind, kind):
        message = f"The model {slot.name!r} is not for this route: it {slot.kind.purpose}."
        raise ApiError(400, message, param="model", code="model_not_supported")


class ReleaseModels:
    """Lets go of the models that a request holds, once its response has been sent or it has ended in any other way."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope[_HOLDS]:
            await self._app(scope, receive, send)
