"""Rank 0's hold on the other ranks."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import distributed

from forerun.errors import ForerunError, GenerationError, InputError
from forerun.ops import Ops
from forerun.ops.platform import Memory
from forerun.parallel.collectives import Group, SharedMemory
from forerun.parallel.follower import LoadRequest, Rendezvous
from forerun.parallel.placement import Placement
from forerun.parallel.remote import Lost, Remote
from forerun.runtime.model import KvSharingLayers

_T = TypeVar("_T")
_START_AGAIN = "The model cannot run without it; start the engine again."
_LAST_WORDS = 5.0  # seconds for a failed rank's fate to become known
_TICK = 0.02


class Ranks(ABC):
    """Rank 0 is this process. A subclass starts the others, and fills in the lists, which are by rank."""

    placements: list[Placement]
    """The asynchronous drafter's comes last, if there is one."""
    addresses: list[str]
    """Those of ranks on one machine are equal."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.followers: list[Remote] = []
        self.models = 0
        """How many have been loaded."""
        self._cleanup = cleanup
        self._shared_memory: SharedMemory | None = None
        self._following = False
        self._failure: str | None = None
        self._answers: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}
        """What the followers' current calls have returned and raised, by rank."""
        self._asking = threading.Lock()  # with GPUs, another thread watches the followers too

    @abstractmethod
    def _host_rendezvous(self) -> tuple[distributed.Store, Rendezvous]: ...

    def connect(self, ops: Ops, backend: str) -> None:
        size = len(self.addresses)
        placed, _ = self._call("place", [(placement, backend) for placement in self.placements[1:size]], lambda: None)
        for rank, (_, name) in enumerate(placed, 1):
            if name != ops.name:
                raise InputError(f"Rank {rank} has the {name} back end, but rank 0 has {ops.name}. Install them alike.")
        memories = [ops.platform.memory(), *(memory for memory, _ in placed)]
        if ops.device.type == "cpu":
            counts = map(self.addresses.count, self.addresses)
            memories = [memory._replace(ranks=count) for memory, count in zip(memories, counts, strict=True)]
        self.memory: Memory = min(memories, key=lambda memory: memory.available / memory.ranks)
        store, rendezvous = self._host_rendezvous()
        joins = [(rendezvous, rank, size, self.addresses[rank], self._shared_memory) for rank in range(1, size)]
        join = partial(Group, store, 0, size, self.addresses[0], ops.device, self._shared_memory, self._is_broken)
        _, self.group = self._call("join", joins, join)
        self._cleanup.callback(delattr, self, "group")  # closes its sockets now, not at the next collection
        if ops.device.type == "cuda":
            closing = threading.Event()
            threading.Thread(target=self._watch_gpus, args=(closing,), name="forerun-ranks", daemon=True).start()
            self._cleanup.callback(closing.set)

    def load(self, request: LoadRequest, own_part: Callable[[], _T]) -> tuple[list[Any], _T]:
        """Have every rank load at once. Returns the followers' reports, and this rank's part."""
        loaded = self._between_passes("load", (request,), own_part)
        self.models += 1
        return loaded

    def attach(self, model: int, layers: KvSharingLayers, own_part: Callable[[], _T]) -> _T:
        """The same for layers that share the KV cache of the model with this number."""
        return self._between_passes("attach", (model, layers), own_part)[1]

    @contextmanager
    def leading(self, message: Any) -> Iterator[None]:
        """Announce a call, which the body then makes too. After any fault the ranks are out of step for good."""
        self.raise_if_failed()
        try:
            self.group.announce(message)
            yield
        except Exception as error:
            cause = self._diagnose() or f"Rank 0 failed ({type(error).__name__}: {error})"
            self._failure = self._failure or f"{cause}. {_START_AGAIN}"
            raise GenerationError(self._failure) from error

    def raise_if_failed(self) -> None:
        if self._failure:
            raise GenerationError(self._failure)

    def _between_passes(self, method: str, arguments: tuple, own_part: Callable[[], _T]) -> tuple[list[Any], _T]:
        if self._following:
            self._following = False
            self._await(partial(self.group.announce, None))
        results = self._call(method, [arguments] * len(self.followers), own_part)
        self._start("follow", [()] * len(self.followers))
        self._following = True
        return results

    def _call(self, method: str, arguments: Sequence[tuple], meanwhile: Callable[[], _T]) -> tuple[list[Any], _T]:
        self._start(method, arguments)
        return self._await(meanwhile)

    def _start(self, method: str, arguments: Sequence[tuple]) -> None:
        with self._asking:
            self._answers.clear()
            for follower, own in zip(self.followers, arguments, strict=True):
                follower.start(method, *own)

    def _await(self, meanwhile: Callable[[], _T]) -> tuple[list[Any], _T]:
        """Followers are not awaited in turn, since one may itself be waiting for another that has died."""
        try:
            value = meanwhile()
        except (RuntimeError, ConnectionError) as error:
            raise GenerationError(f"The ranks could not start. {self._diagnose() or error}.") from error
        while len(self._answers) < len(self.followers) and not self._errors:
            self._collect(_TICK)
        if self._errors:
            failure = next(iter(self._errors.values()))
            if isinstance(failure, ForerunError):
                raise failure
            raise GenerationError(f"The ranks could not start. {self._diagnose()}.") from failure
        return [answer for _, answer in sorted(self._answers.items())], value

    def _collect(self, seconds: float = 0.0) -> None:
        """Take the results that have come, waiting this long for each."""
        with self._asking:
            for rank, follower in enumerate(self.followers, 1):
                if rank not in self._answers and rank not in self._errors and follower.has_result(seconds):
                    try:
                        self._answers[rank] = follower.result()
                    except Exception as error:
                        self._errors[rank] = error

    def _is_broken(self) -> bool:
        self._collect()
        return bool(self._errors)

    def _diagnose(self) -> str | None:
        """One rank's death fails the others' exchanges too, so a death is reported before any error."""
        deadline = time.monotonic() + _LAST_WORDS
        while True:
            self._collect(_TICK)
            errors = list(self._errors.items())
            for rank, error in errors:
                if isinstance(error, Lost):
                    return f"Rank {rank} {error}"
            if len(self._answers) + len(errors) == len(self.followers) or time.monotonic() > deadline:
                return next((f"Rank {rank} failed ({error})" for rank, error in errors), None)

    def _watch_gpus(self, closing: threading.Event) -> None:
        """NCCL waits on the device, where nothing notices that a rank is gone."""
        group = self.group
        while not closing.wait(1.0):
            if self._following and self._is_broken():
                self._failure = f"{self._diagnose() or 'A rank failed'}. {_START_AGAIN}"
                break
        group.abort()
