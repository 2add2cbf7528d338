"""The slots that one sequence holds for its recurrent state, and where in its text a state is worth saving."""

from forerun.paging.digests import Digests
from forerun.paging.layout import PAGE_SLOTS, StateSlots, pages_for
from forerun.paging.pool import Pool
from forerun.paging.pools import Pools

LEAST_SHARED = 4 * PAGE_SLOTS
"""How far a text must match cached pages past its best saved state for that border to get a state of its own."""
_OPENING = PAGE_SLOTS
"""Most tokens at a prompt's end that the next turn may lack: templates drop the `<think>` that opened an answer."""


class HeldStates:
    """The part of an `Allocation` that serves recurrent layers.

    Such a state cannot be rewound, so a later text can start only where one was saved: at the last page borders of a
    prompt, at the last of an answer, and where two prompts were seen to part. A state is saved in the middle of a
    pass or a commit, so saving never costs a pass.
    """

    def __init__(self, pools: Pools, digests: Digests) -> None:
        self._pools = pools
        self._digests = digests
        self._own = self._restore = self._save = self._save_at = -1
        self._start = self._prompt_length = 0
        self._prompt_borders: list[int] = []
        self._answer_digest: bytes | None = None

    def open(self, start: int, matched: int, prompt_length: int) -> None:
        """Go on from the state saved after `start` tokens. Other texts have begun with the first `matched`."""
        self._start, self._prompt_length = start, prompt_length
        if start:
            [self._restore] = self._pools.saved_states.share([self._digest(start)])
        borders = [matched] if matched - start >= LEAST_SHARED else []
        borders += [_last_border(prompt_length - _OPENING + 1), _last_border(prompt_length)]
        self._prompt_borders = [border for border in borders if border > start]

    def held(self) -> dict[Pool, list[int]]:
        return {
            self._pools.states: [self._own] if self._own >= 0 else [],
            self._pools.saved_states: [slot for slot in (self._restore, self._save) if slot >= 0],
        }

    @property
    def available(self) -> bool:
        """Whether it has a slot of its own, or can take one."""
        return self._own >= 0 or self._pools.states.free > 0

    def take_own(self) -> None:
        if self._own < 0:
            [self._own] = self._pools.states.allocate(1)

    def plan(self, start: int, end: int, spare: int) -> StateSlots:
        """For a pass that commits tokens `start` to `end`, and perhaps up to `spare` more."""
        saved = self._pools.saved_states
        border = self._border_to_save(start, end, spare)
        if border is not None and self._pools.caching and saved.free:
            [self._save], self._save_at = saved.allocate(1), border
        return StateSlots(self._own, self._restore, self._save, self._save_at)

    def advance(self, computed: int) -> None:
        saved = self._pools.saved_states
        if self._restore >= 0 and computed > self._start:
            saved.release([self._restore])
            self._restore = -1
        if self._save >= 0:
            if computed > self._save_at:
                self._publish()
            saved.release([self._save])
            self._save = self._save_at = -1

    def _border_to_save(self, start: int, end: int, spare: int) -> int | None:
        """A pass can save one state. The borders are in the order of how likely they are to be used again."""
        for border in self._prompt_borders:
            if start <= border < end:
                return border
        border = max(pages_for(max(start, self._prompt_length, 1)) * PAGE_SLOTS, _last_border(end))
        return border if border < end + spare else None

    def _publish(self) -> None:
        """An answer keeps only its latest state. One that another text saved first is not this answer's to drop."""
        saved, digest = self._pools.saved_states, self._digest(self._save_at)
        if self._save_at >= self._prompt_length:
            if self._answer_digest is not None:
                saved.forget(self._answer_digest)
            self._answer_digest = None if digest in saved else digest
        saved.publish(digest, self._save)

    def _digest(self, border: int) -> bytes:
        return self._digests[border // PAGE_SLOTS - 1]


def _last_border(length: int) -> int:
    """The last page border that has one of `length` tokens after it."""
    return (length - 1) // PAGE_SLOTS * PAGE_SLOTS
