"""The responses that a later request may go on from. They are kept in memory, within bounds."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass

from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.translation import Json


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


class ResponseStore:
    """The least recently used go first. Any thread may call it."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def put(self, response: Json, history: bytes) -> None:
        stored = Stored(history, encoded(response), {item["id"]: encoded(item) for item in response["output"]})
        with self._lock:
            self._stored[response["id"]] = stored
            self._size += stored.size
            while self._size > limits.MAX_STORED_BYTES or len(self._stored) > limits.MAX_STORED_RESPONSES:
                self._size -= self._stored.popitem(last=False)[1].size

    def get(self, identity: str, param: str | None = None) -> Stored:
        with self._lock:
            if identity not in self._stored:
                raise _missing("response", identity, param)
            self._stored.move_to_end(identity)
            return self._stored[identity]

    def item(self, identity: str, param: str) -> bytes:
        with self._lock:
            stored = self._stored.get("resp_" + "".join(identity.split("_")[1:2]))
        if stored is None or identity not in stored.items:
            raise _missing("item", identity, param)
        return stored.items[identity]

    def delete(self, identity: str) -> None:
        with self._lock:
            if identity not in self._stored:
                raise _missing("response", identity, None)
            self._size -= self._stored.pop(identity).size


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that the store can find it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def encoded(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _missing(kind: str, identity: str, param: str | None) -> ApiError:
    message = (
        f"No {kind} with the id {identity[:80]!r} is stored. This server keeps only recent ones, until it stops, "
        "and none that had store set to false. Send the whole conversation as input."
    )
    if param is None:
        return ApiError(404, message)
    return ApiError(400, message, param=param, code="previous_response_not_found" if kind == "response" else None)
