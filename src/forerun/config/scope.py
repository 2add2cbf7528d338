"""Which requests may share what earlier ones left behind."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from cachetools import LRUCache

from forerun.errors import InputError, shown

_State = TypeVar("_State")


@dataclass(frozen=True, slots=True)
class Scope:
    """Requests share cached prefixes, drafters' tables and stored responses only within one scope.

    The fields are SHA-256 digests, or empty where there is no API key, no `cache_salt` or only one user.
    """

    key: bytes = field(default=b"", repr=False)
    salt: bytes = field(default=b"", repr=False)
    user: bytes | None = field(default=b"", repr=False, compare=False)
    """Who in the scope is asking, or None if that is unknown. It divides lookup's earlier answers, and nothing else."""

    def within(self, cache_salt: str | None) -> Self:
        """The part of this scope that a request's `cache_salt` names."""
        if cache_salt is None:
            return self
        if not isinstance(cache_salt, str) or not cache_salt:
            raise InputError(f"cache_salt must be a text that is not empty, not {shown(cache_salt)}.")
        return replace(self, salt=hashlib.sha256(self.salt + cache_salt.encode(errors="surrogatepass")).digest())

    def for_user(self, labels: Mapping[str, object]) -> Self:
        """Where a key may serve many people, requests are one user's only if they have the same salt and `labels`."""
        if not (labels or self.salt):
            return replace(self, user=None)
        return replace(self, user=hashlib.sha256(ascii(labels).encode()).digest())

    @property
    def digest(self) -> bytes:
        """What the chain of a text's page hashes begins with."""
        return hashlib.sha256(self.key.hex().encode() + b":" + self.salt.hex().encode()).digest()


NO_SCOPE = Scope()
"""That of every request with neither an API key nor a `cache_salt`."""


class PerScope(LRUCache[Scope, _State]):
    """A state for each of the `most` scopes that were last in use. Any other scope starts with a `new` one."""

    def __init__(self, new: Callable[[], _State], most: int) -> None:
        super().__init__(most)
        self._new = new

    def __missing__(self, scope: Scope) -> _State:
        self[scope] = state = self._new()
        return state
