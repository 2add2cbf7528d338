"""Keeps the faults of a drafter or an observer from reaching a request."""

import logging
from collections.abc import Callable, Iterable
from inspect import ismethod
from operator import attrgetter
from typing import Any, TypeVar, cast

import numpy as np

from forerun.config.speculation import HAS_COMPILED_TREES
from forerun.ops.types import NO_TOKEN
from forerun.speculation.candidates import NO_CANDIDATES, Candidates, Tips
from forerun.speculation.drafter import Drafter
from forerun.speculation.observer import Observer
from forerun.speculation.sequence import SequenceState

if HAS_COMPILED_TREES:
    from forerun.speculation._trees import are_sound

logger = logging.getLogger(__name__)

_CONTRACTS = {name: each for name, each in (vars(Drafter) | vars(Observer)).items() if not name.startswith("_")}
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
        for name in _CONTRACTS.keys() - {"release"}:
            method = getattr(inner, name, None)
            if ismethod(method) and method.__func__ is _CONTRACTS[name]:
                setattr(self, name, method)  # a default cannot fail, and some are called for each sequence and level

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sees through the guard."""
        return type(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def grow(self, tips: Tips) -> Candidates:
        """Drops guesses that the target has no token for. A confidence that is no probability fails its sequence."""
        served = {s: paths for s, paths in tips.items() if s not in self._abandoned} if self._abandoned else tips
        try:
            if served:
                return self._checked(served).for_tips(served, tips)
        except Exception as error:
            self._fail(served, error)
        return NO_CANDIDATES.for_tips({}, tips)

    def release(self, sequence: SequenceState) -> None:
        self._abandoned.discard(sequence)
        try:
            self._inner.release(sequence)
        except Exception as error:
            self._fail((), error)

    def _checked(self, tips: Tips) -> Candidates:
        grown: Candidates = self._inner.grow(tips)
        tokens, confidences, kinds = grown
        shape = sum(map(len, tips.values())), tokens.shape[-1]
        if not tokens.shape == confidences.shape == (tokens if kinds is None else kinds).shape == shape:
            raise ValueError("its arrays do not all have one row for each tip")
        if HAS_COMPILED_TREES and are_sound(tokens, confidences, self._vocab_size):
            return grown
        is_probability = (confidences >= 0) & (confidences <= 1)
        sound = is_probability & (tokens >= NO_TOKEN) & (tokens < self._vocab_size)
        owners = [sequence for sequence, paths in tips.items() for _ in paths]
        if failed := {owners[row] for row in np.nonzero(~is_probability)[0]}:
            cause = "it gave NaN" if np.isnan(confidences).any() else "its confidence is not a probability"
            self._fail(failed, ValueError(cause))
            sound[[sequence in failed for sequence in owners]] = False
        return Candidates(np.where(sound, tokens, NO_TOKEN), np.where(sound, confidences, 0.0), kinds)

    def _fail(self, sequences: Iterable[SequenceState], error: Exception) -> None:
        self._abandoned.update(sequences)
        (self._on_failure or self._warn)(error)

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
        try:
            return getattr(guard._inner, name)(*arguments)
        except Exception as error:
            return guard._fail(about, error)

    return method


for _name, _member in _CONTRACTS.items():
    if _name not in vars(_Guard):
        setattr(_Guard, _name, _guarded_method(_name) if callable(_member) else property(attrgetter(f"_inner.{_name}")))
