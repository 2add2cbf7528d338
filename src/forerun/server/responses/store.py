"""The responses that a later request may go on from. They are kept in memory, within bounds."""

import threading
from contextlib import suppress
from dataclasses import dataclass

from cachetools import LRUCache

from forerun.config.scope import Scope
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.protocol import Json
from forerun.server.wire import encoded


@dataclass(frozen=True)
class Stored:
    """As JSON, whose size is known. Each has its whole conversation, so none is lost with another."""

    history: bytes
    """The chat messages before the answer, without the instructions."""
    response: bytes
    items: dict[str, bytes]
    """Those of its output, by id."""

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response) + sum(map(len, self.items.values()))


class ResponseStores:
    """A store for each API key, with an equal share of the server's bounds. Only the event loop calls it."""

    def __init__(self, keys: int) -> None:
        self._share = max(limits.MAX_STORED_BYTES // keys, limits.LEAST_STORED_SHARE) if keys > 1 else None
        self._stores: dict[bytes, ResponseStore] = {}

    def of(self, scope: Scope) -> "ResponseStore":
        """A key's salts share one store, since a request to read or delete a response has no salt."""
        if scope.key not in self._stores:
            self._stores[scope.key] = ResponseStore(self._share)
        return self._stores[scope.key]


class ResponseStore:
    """The least recently used go first. Any thread may call it."""

    def __init__(self, share: int | None = None) -> None:
        least = (
            limits.MAX_STORED_BYTES // limits.MAX_STORED_RESPONSES
        )  # counting each as this large bounds their number
        room = share or limits.MAX_STORED_BYTES
        self._stored: LRUCache[str, Stored] = LRUCache(room, getsizeof=lambda stored: max(stored.size, least))
        self._lock = threading.Lock()

    def put(self, response: Json, history: bytes) -> None:
        """One that is larger than the whole store is not kept, and evicts nothing."""
        stored = Stored(history, encoded(response), {item["id"]: encoded(item) for item in response["output"]})
        with self._lock, suppress(ValueError):
            self._stored[response["id"]] = stored

    def get(self, identity: str, param: str | None = None) -> Stored:
        with self._lock:
            stored = self._stored.get(identity)
        if stored is None:
            raise _missing("response", identity, param)
        return stored

    def item(self, identity: str, param: str) -> bytes:
        with self._lock:
            stored = self._stored.get("resp_" + "".join(identity.split("_")[1:2]))
        if stored is None or identity not in stored.items:
            raise _missing("item", identity, param)
        return stored.items[identity]

    def delete(self, identity: str) -> None:
        with self._lock:
            if self._stored.pop(identity, None) is None:
                raise _missing("response", identity, None)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that the store can find it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _missing(kind: str, identity: str, param: str | None) -> ApiError:
    message = (
        f"No {kind} with the id {identity[:80]!r} is stored. This server keeps only recent ones, until it stops, "
        "and none that had store set to false. Send the whole conversation as input."
    )
    if param is None:
        return ApiError(404, message)
    return ApiError(400, message, param=param, code="previous_response_not_found" if kind == "response" else None)
