"""Keeps the faults of a drafter or an observer from reaching a request."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any, TypeVar, cast

from forerun.speculation.drafter import Candidate, Drafter, Tips
from forerun.speculation.observer import Observer
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path

logger = logging.getLogger(__name__)

_Inner = TypeVar("_Inner", bound=Drafter | Observer)


def guarded(inner: _Inner, vocab_size: int = 0, on_failure: Callable[[Exception], None] | None = None) -> _Inner:
    """A stand-in for `inner` whose methods return None where `inner` raises. The sequences of that call go on alone.

    A drafter's guesses must lie below the target's `vocab_size`. Without `on_failure`, the first fault is logged.
    """
    return cast(_Inner, _Guard(inner, vocab_size, on_failure))


class _Guard:
    """It finds the methods to guard in the two contracts themselves, so a new one cannot be missed."""

    def __init__(self, inner: Any, vocab_size: int, on_failure: Callable[[Exception], None] | None) -> None:
        self._inner = inner
        self._vocab_size = vocab_size
        self._on_failure = on_failure
        self._abandoned: set[SequenceState] = set()
        self._warned = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sees through the guard."""
        return type(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def grow(self, tips: Tips) -> list[list[Candidate]]:
        """Drops guesses that the target has no token for. A confidence that is no probability fails its sequence."""
        served = {sequence: paths for sequence, paths in tips.items() if sequence not in self._abandoned}
        grown = (self._try(served, self._inner.grow, served) if served else None) or []
        if len(grown) == sum(map(len, tips.values())) and self._all_sound(grown):
            return grown
        each = iter(grown)
        found = {s: self._try([s], self._checked, [*islice(each, len(paths))], paths) for s, paths in served.items()}
        return [each for sequence, paths in tips.items() for each in found.get(sequence) or [[] for _ in paths]]

    def release(self, sequence: SequenceState) -> None:
        self._try([], self._inner.release, sequence)
        self._abandoned.discard(sequence)

    def _all_sound(self, grown: list[list[Candidate]]) -> bool:
        size = self._vocab_size
        for candidates in grown:
            for token, confidence, _ in candidates:
                if not (0 <= token < size and 0.0 <= confidence <= 1.0):
                    return False
        return True

    def _checked(self, grown: list[list[Candidate]], paths: Sequence[Path]) -> list[list[Candidate]]:
        if len(grown) < len(paths):
            raise ValueError("it left out a node")
        for _, confidence, _ in chain.from_iterable(grown):
            if not 0 <= confidence <= 1:
                raise ValueError("it gave NaN" if math.isnan(confidence) else "its confidence is not a probability")
        return [[each for each in candidates if 0 <= each.token < self._vocab_size] for candidates in grown]

    def _try(self, sequences: Iterable[SequenceState], call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            self._abandoned.update(sequences)
            (self._on_failure or self._warn)(error)
            return None

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("The %s drafter failed (%s). Requests that it fails go on without it.", self.name, error)


def _guarded_method(name: str) -> Callable[..., Any]:
    """A method whose first argument is a sequence is about that sequence, and is skipped once it has been failed."""

    def method(guard: _Guard, *arguments: Any) -> Any:
        about = arguments[:1] if arguments and isinstance(arguments[0], SequenceState) else ()
        if about and about[0] in guard._abandoned:
            return None
        return guard._try(about, getattr(guard._inner, name), *arguments)

    return method


for _name, _member in (vars(Drafter) | vars(Observer)).items():
    if callable(_member) and not _name.startswith("_") and _name not in vars(_Guard):
        setattr(_Guard, _name, _guarded_method(_name))
