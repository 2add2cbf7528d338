"""The contract by which every kind of drafter is found, sized and loaded."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, NamedTuple, Self

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.ops import Ops
from forerun.ops.blocks import BlockFormat
from forerun.ops.program import Program
from forerun.ops.types import Storage
from forerun.paging.layout import CacheSizes
from forerun.runtime.disk_cache import DiskCache
from forerun.runtime.footprint import Footprint
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec
from forerun.speculation.drafter import Drafter
from forerun.text.tokenizer import Tokenizer

LoadModel = Callable[[Checkpoint, Storage, Storage | None, CacheSizes], Runner]
"""Loads a model of its own for a drafter, given its checkpoint, dtype, quantization and the sizes of its cache."""


class Setup(NamedTuple):
    """What is known before any of the target's weights are read."""

    config: EngineConfig
    checkpoint: Checkpoint
    target: ModelSpec
    ops: Ops


class Host(NamedTuple):
    """The loaded target, which a drafter is loaded beside."""

    runner: Runner
    tokenizer: Tokenizer
    sizes: CacheSizes
    """The pages and state slots that the memory budget counted the drafter's `footprint` for."""
    load_model: LoadModel
    disk: DiskCache | None = None
    """The target's prefix cache on disk, which a drafter with a KV cache joins."""


class NoDrafter(Exception):
    """There is no drafter of some kind for this target, which is no fault. A message tells the user why."""


class DrafterSpec(ABC):
    """A drafter that is not loaded yet. Making one checks it against the target, so a refusal comes early.

    A kind without weights needs only `title`, `keyword` and `load`. Each kind is listed in `registry.py`.
    """

    title: str
    """Names the kind in messages, such as "draft model"."""
    keyword: ClassVar[str | None] = None
    """The `speculative_model` that asks for this kind, if it needs no checkpoint to be named: "[ngram]", say."""
    own_settings: ClassVar[Collection[str]] = ()
    """Those of `SpeculationConfig.kind_settings` that it honours. The others rule it out."""
    joins_others: ClassVar[bool] = False
    """Whether "auto" adds it to a drafter that was found before it."""

    taps: tuple[int, ...] = ()
    """The target's hidden states that it will observe."""
    footprint = Footprint()
    programs: Sequence[Program] = ()
    """What it will run. A back end that checks itself on the device does so for these operations."""
    formats: Collection[BlockFormat] = ()
    """The quantized formats that its checkpoint's matrices are kept in."""

    def __init__(self, setup: Setup, source: Checkpoint | None = None, dtype: Storage = "float16") -> None:
        """`source` holds its weights, which are of `dtype` unless they are quantized."""
        self.config = setup.config
        self.source = source
        self.dtype = dtype
        self.storage = storage_for(setup.config, dtype)
        settings = setup.config.speculation
        self.width = max(settings.shape or [settings.max_children])
        """Most candidates that it should give for one node."""
        self.max_length = settings.max_model_len or sys.maxsize
        """It should not guess for a sequence that holds this many tokens."""
        self.rejection = settings.verification == "rejection"

    def __str__(self) -> str:
        return f"the {self.title} in {self.source.name}" if self.source else self.title

    @classmethod
    def claims(cls, setup: Setup, source: Checkpoint) -> bool:
        """Whether a checkpoint that the user named as the drafter is of this kind."""
        return False

    @classmethod
    def find(cls, setup: Setup) -> Self:
        """The drafter of this kind that the target gets when none is named. It may raise `NoDrafter`."""
        return cls(setup)

    @abstractmethod
    def load(self, host: Host) -> Drafter: ...


def storage_for(config: EngineConfig, dtype: Storage, auto: Storage = "int8") -> Storage:
    """How a drafter's matrices are kept. Rounding them costs a few guesses and cannot change the text."""
    quantization = config.speculation.quantization
    return dtype if quantization == "none" else auto if quantization == "auto" else quantization
