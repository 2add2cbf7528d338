"""Settings that count tokens or requests."""

import re
from fractions import Fraction
from typing import Any

_COUNT = re.compile(r"(-?\d{1,18})([KM]?)|(\d{1,9}(?:\.\d{1,9})?)([km])")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


class DeviceDefault(int):
    """A default that an engine replaces with the one for its device. Until then it reads as a CPU's."""


def read_count(given: Any) -> Any:
    """A count from its text, in which, as in vLLM, k and m are powers of 1,000 and K and M are powers of 1,024."""
    if not isinstance(given, str) or not (count := _COUNT.fullmatch(given)):
        return given
    return int(Fraction(count[1] or count[3]) * _UNITS[count[4] or count[2]])
