"""How the recurrent kernels read a batch: a sequence's slots, and the guesses in a row's mask."""

import triton
import triton.language as tl

from forerun.step import MAX_GUESSES

GUESSES = tl.constexpr(MAX_GUESSES)


@triton.jit
def read_slots(slots: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's `StateSlots`, with the slot that it goes on from in the place of `restore`."""
    slots += 4 * sequence
    own, restore = tl.load(slots), tl.load(slots + 1)
    return own, tl.where(restore < 0, own, restore), tl.load(slots + 2), tl.load(slots + 3)


@triton.jit
def last_guess(mask: tl.tensor) -> tl.tensor:
    """The number of the highest bit, which is a float's exponent. The next bit is cleared lest it round up."""
    return ((mask & ~(mask >> 1)).to(tl.float32).to(tl.int32, bitcast=True) >> 23).to(tl.int64) - 127
