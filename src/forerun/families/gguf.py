"""The plain data in which a family says how llama.cpp's converter writes it. `checkpoints/gguf/` reads it.

Keys are given without their architecture's prefix, and the tensors of a layer without `blk.N.`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Key:
    """A key's value, divided by that of the key `per`. A file that lacks it is refused, unless it is `assumed`."""

    name: str
    per: str | None = None


@dataclass(frozen=True)
class Known:
    """What published models have but files do not say, by the value of the key that tells those models apart."""

    key: str
    table: Mapping[int, Any]
    otherwise: Any = None


@dataclass(frozen=True)
class Varies:
    """Whether a key has different values for different layers."""

    key: str


@dataclass(frozen=True)
class Common:
    """The one value other than 0 in a key's list for the blocks, or `otherwise` if all are 0."""

    key: str
    otherwise: Any = None


@dataclass(frozen=True)
class Holders:
    """The layers that have this tensor, counted from 1."""

    tensor: str


@dataclass(frozen=True)
class Inputs:
    """The inputs of this matrix in the first layer that has it, or None if none has."""

    tensor: str


@dataclass(frozen=True)
class Holds:
    """Whether some layer has this tensor, or one of these, but not the tensor `without`."""

    tensor: str | tuple[str, ...]
    without: str | None = None


@dataclass(frozen=True)
class Rows:
    """The length of a tensor, or of each expert's part of it. None if the file lacks it."""

    tensor: str


@dataclass(frozen=True)
class LayerTypes:
    """The type of each layer: that of the first tensor in `marks` that it has, or else attention.

    If the file has a window but no pattern, the last of every `period` layers has full attention and the others slide.
    """

    marks: Mapping[str, str] = field(default_factory=dict)
    period: int = 1


@dataclass(frozen=True)
class PerLayer:
    """A `per_layer_config` with the key of each field. Sliding layers take the key's `_swa` twin if there is one."""

    keys: Mapping[str, str]


@dataclass(frozen=True)
class Rope:
    """The `rope_parameters` that the file's `rope.` keys and tensors stand for, and the family's `own` ones."""

    own: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Blob:
    """How the files of Ollama's converter differ from those of llama.cpp's."""

    architecture: str | None = None
    """If Ollama has another name for it."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """llama.cpp's names, by Ollama's."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """The same."""
    known: Mapping[str, Any] = field(default_factory=dict)
    """What the published models have, for keys that a blob may lack."""
    mended: Mapping[str, Any] = field(default_factory=dict)
    """For keys that a blob may also get wrong."""
    tokenizer: Mapping[str, Any] = field(default_factory=dict)
    """Constants, for keys under `tokenizer.` that a blob may lack."""


@dataclass(frozen=True)
class Gguf:
    """A value in `fields`, `assumed` or `only` is a constant, one of the classes above, or a dict of such values."""

    architectures: tuple[str, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Of the config, beside or in place of those that all architectures have (`checkpoints/gguf/config.py`)."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """For keys that a file may leave out or set to 0. None leaves the field to the family's default."""
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values that keys may have. Any other stands for arithmetic that the family lacks."""
    marked_by: str | None = None
    """Where families share an architecture, a key that is set only in this one's files."""

    tensors: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """Names in the file, by transformers' names, where the gguf package's table does not give them."""
    named_as: str | None = None
    """An architecture whose table in the gguf package gives the other names, if that has none for this one."""
    spare: tuple[str, ...] = ()
    """Regular expressions for tensors that a file may hold and the family does not read."""
    plus_one: tuple[str, ...] = ()
    """Regular expressions for transformers' names of the norms that are stored with 1 added."""
    paired_heads: bool = False
    """The two halves of each query and key head are interleaved."""
    tiled_value_heads: bool = False
    """A delta net's value heads take turns by key head, where transformers has those of one key head together."""
    ollama: Blob = field(default_factory=Blob)

    def variant(self, *architectures: str, **changes: Any) -> "Gguf":
        """For a family that is written much like this one. Dicts are added to, and other attributes are replaced."""
        added = {name: getattr(self, name) | each for name, each in changes.items() if isinstance(each, dict)}
        return replace(self, architectures=architectures, **changes | added)


SLIDING_ROPE = {"full_attention": Rope(), "sliding_attention": {"rope_theta": Key("rope.freq_base_swa")}}
"""For a family whose sliding layers turn by frequencies of their own, which are never scaled."""
