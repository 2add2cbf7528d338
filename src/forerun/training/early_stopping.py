"""Early stopping for learning in rounds: when the next fit is due, and whether fits still help."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from forerun.config.model_fields import Fields, read_json
from forerun.errors import InputError
from forerun.files.atomic import write_atomically

_VERSION = 1
_LEAST_TOKENS = 8192  # new ones for a fit; fewer teach less than the fit costs
_GROWTH = 0.5  # of the tokens that the last fit had, how many new ones the next waits for
_LEAST_GAIN = 0.005  # in a head's score; a fit that gains less has stalled
_LEAST_JUDGED = 2000  # held-out tokens; with fewer, luck could hide a gain
_PATIENCE = 2  # stalls in a row that end learning


@dataclass
class EarlyStopping:
    tokens: int = 0
    """How many tokens the last fit was trained on."""
    stalls: int = 0
    """How many fits in a row have gained next to nothing."""

    @property
    def wanted(self) -> int:
        """How many new tokens the next fit waits for."""
        return max(int(_GROWTH * self.tokens), _LEAST_TOKENS)

    @property
    def converged(self) -> bool:
        return self.stalls >= _PATIENCE

    def record(self, gain: float, judged: int) -> None:
        """Count a fit whose score rose by `gain` on this many held-out tokens."""
        if gain >= _LEAST_GAIN:
            self.stalls = 0
        elif judged >= _LEAST_JUDGED:
            self.stalls += 1

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps({"version": _VERSION, **asdict(self)}).encode())

    @classmethod
    def read(cls, path: Path) -> "EarlyStopping":
        fields = Fields(read_json(path), str(path))
        if fields.get("version") != _VERSION or not all(type(fields.get(key)) is int for key in ("tokens", "stalls")):
            raise InputError(f"{path} is damaged, or from another version of Forerun. Delete it: the rest is kept.")
        return cls(fields.get("tokens"), fields.get("stalls"))
