"""Whose earlier answers lookup keeps, within one bound on memory."""

from operator import attrgetter, methodcaller

from cachetools import LRUCache

from forerun.config.scope import Scope
from forerun.config.speculation import HAS_COMPILED_TREES
from forerun.speculation.tree import Token

if HAS_COMPILED_TREES:
    from forerun.speculation._trees import AnswerIndex

USER_TOKENS = 2**18
"""The most that one user's index holds. It then takes about 10 MB."""
TOTAL_BYTES = 64 * 10**6


class EarlierAnswers:
    """An index for each user. When they outgrow the bound, the API key that holds most loses its least recent user.

    A client can make up any number of users, but no keys. So it cannot push another key below an equal share.
    """

    def __init__(self) -> None:
        self._users_by_key: dict[bytes, LRUCache[tuple[bytes, bytes | None], AnswerIndex]] = {}

    @property
    def nbytes(self) -> float:
        return sum(users.currsize for users in self._users_by_key.values())

    def of(self, scope: Scope) -> "AnswerIndex | None":
        users = self._users_by_key.get(scope.key)
        return users.get((scope.salt, scope.user)) if users else None

    def add(self, scope: Scope, tokens: list[Token], start: int) -> None:
        """The answer is `tokens` from `start` on. That of an unknown user is not kept."""
        if scope.user is None:
            return
        index = self.of(scope) or AnswerIndex(USER_TOKENS)
        index.add(tokens, start)
        if scope.key not in self._users_by_key:
            self._users_by_key[scope.key] = LRUCache(TOTAL_BYTES, getsizeof=methodcaller("bytes"))
        self._users_by_key[scope.key][scope.salt, scope.user] = index  # which also counts its new size
        while self.nbytes > TOTAL_BYTES:
            max(self._users_by_key.values(), key=attrgetter("currsize")).popitem()

    def clear(self) -> None:
        self._users_by_key.clear()
