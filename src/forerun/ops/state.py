"""The kinds of state that a layer can keep. Layers of an equal kind share one allocation."""

from collections.abc import Mapping
from dataclasses import dataclass

from forerun.ops.types import Pages, States


@dataclass(frozen=True)
class KeyValues:
    kv_heads: int
    head_dim: int
    window: int | None = None
    """A row sees only this many positions, its own included."""


@dataclass(frozen=True)
class Convolution:
    """It keeps the last `width - 1` inputs. A guess's record is its input."""

    channels: int
    width: int

    @property
    def state_floats(self) -> int:
        return (self.width - 1) * self.channels

    @property
    def record_floats(self) -> int:
        return self.channels


@dataclass(frozen=True)
class Recurrence:
    """It keeps a matrix [key_dim, value_dim] for each head. A guess's record is its key, its update and its decay."""

    heads: int
    key_dim: int
    value_dim: int

    @property
    def state_floats(self) -> int:
        return self.heads * self.key_dim * self.value_dim

    @property
    def record_floats(self) -> int:
        return self.heads * (self.key_dim + self.value_dim + 1)


Recurrent = Convolution | Recurrence
Kind = KeyValues | Recurrent


@dataclass(frozen=True, eq=False)
class State:
    """The storage of each kind of layer that a model has."""

    pages: Mapping[KeyValues, Pages]
    recurrent: Mapping[Recurrent, States]


NO_STATE = State({}, {})
