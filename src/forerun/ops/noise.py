"""Keyed Gumbel noise: a pure function of a 64-bit key and a token id. Every back end computes this same hash."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def noise_key(seed: int, sample_index: int, position: int, stream: str = "target") -> int:
    """The key for the token at `position`. Streams with different names are independent."""
    digest = hashlib.blake2b(f"{seed} {sample_index} {position} {stream}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The finalizer of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x


def gumbel(key: int, tokens: NDArray[np.integer]) -> NDArray[np.float32]:
    """Standard Gumbel noise for each token id."""
    bits = _mix(_mix(tokens.astype(np.uint32) ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    # Large noise decides rare tokens, so it comes from small `tail`, where float32 is dense.
    tail = np.minimum(((bits >> 1).astype(np.float32) + np.float32(0.5)) * np.float32(2**-31), np.float32(1 - 2**-24))
    return -np.log(-np.log1p(-tail))
