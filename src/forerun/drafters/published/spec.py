"""Finds, sizes and loads a drafter that was published for the target, or that its own checkpoint holds."""

from typing import Self

import torch

from forerun.checkpoints.cache.weights import weights_key
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors
from forerun.config.model_fields import Fields
from forerun.drafters.published import LAYOUTS, Published, layout_of
from forerun.drafters.published.network import Design, Network
from forerun.drafters.published.tapped import TappedDrafter
from forerun.drafters.published.target import Target
from forerun.drafters.published.text import QUEUED_ROWS
from forerun.drafters.spec import DrafterSpec, Host, NoDrafter, Setup
from forerun.drafters.top_k import TopK
from forerun.errors import InputError, ModelError
from forerun.runtime.footprint import Footprint
from forerun.runtime.spec import Storages
from forerun.speculation.drafter import Drafter

_FLOAT_BYTES = 4
_COPIES = 3  # of a step's hidden states: the pass's, the queue's, and the one that is made into features


class PublishedSpec(DrafterSpec):
    title = "published drafter"
    own_settings = ("method",)
    source: Checkpoint

    def __init__(self, setup: Setup, source: Checkpoint, layout: type[Published] | None = None) -> None:
        config = setup.config
        target = Target(setup.checkpoint, setup.target, config.tensor_parallel_size)
        layout = layout or _named_layout(setup, source)
        assert layout
        kind = layout(source.name, _fields(source), target)
        assert issubclass(kind.drafter, TappedDrafter)
        self._drafter = kind.drafter
        super().__init__(setup, source, config.dtype_for(kind.dtype))
        self._cache_dtype = cache_dtype = config.dtype_for(target.spec.dtype)
        tensors, own = open_tensors(source, getattr(torch, self.dtype)), Storages.of(self.dtype, self.storage)
        targets = Storages.of(cache_dtype, config.quantization)
        self.design = design = Design(kind, tensors, own, targets, source)
        if kind.claims(_fields(source)):  # a multi-token module shares its file with tensors of the target
            tensors.check_all_used(kind.unused)
        self.title, self.taps, self.programs = kind.title, kind.taps, list(design.programs.values())
        self.formats = design.formats

        queues = (config.max_num_seqs * QUEUED_ROWS + _COPIES * config.max_num_batched_tokens) * kind.tapped_width
        working = _FLOAT_BYTES * (queues + kind.working_floats(config.max_num_seqs))
        has_borders = design.caches and self._drafter.shifted
        border = _FLOAT_BYTES * design.programs["features"].output.width if has_borders else 0
        weights = design.weight_bytes(split=target.ranks > 1)
        self.footprint = Footprint(weights + working, design.page_bytes(cache_dtype) + border)

    @classmethod
    def claims(cls, setup: Setup, source: Checkpoint) -> bool:
        return _named_layout(setup, source) is not None

    @classmethod
    def find(cls, setup: Setup) -> Self:
        """The one that the target's own checkpoint holds."""
        settings = setup.config.speculation
        if settings.method not in (None, "mtp"):
            raise InputError(f"The method {settings.method!r} needs a drafter. Name its hub id or folder as the model.")
        if settings.revision and settings.method:
            raise InputError("revision is set, but the model's own multi-token module has the model's. Drop it.")
        if settings.revision or not (layout := _built_in_layout(setup)):  # a revision is about a sibling
            raise NoDrafter
        return cls(setup, setup.checkpoint, layout)

    def load(self, host: Host) -> Drafter:
        kind, network = self.design.kind, Network(self.design, host.runner, self._cache_dtype)
        top_k = TopK(network.ops, self.width, self.rejection)
        drafter = self._drafter(kind, network, top_k, self.max_length, self.config.enable_prefix_caching)
        if host.disk:
            drafter.join(host.disk, (weights_key(self.source), self.dtype, self.storage, self.max_length))
        return drafter


def _named_layout(setup: Setup, source: Checkpoint) -> type[Published] | None:
    """What a checkpoint that was named as the drafter holds, if it is a published one. It must agree with `method`."""
    method = setup.config.speculation.method
    if method == "mtp" and source.name == setup.checkpoint.name:
        return _built_in_layout(setup)
    layout = layout_of(source.name, _fields(source))
    if source.gguf and not any(name.startswith("blk.0.") for name in source.gguf.tensors):
        layout = layout or _module_in(Target(source, setup.target))  # llama.cpp's converter can write one by itself
    if method and (not layout or method not in layout.methods):
        holds = layout and f"holds the {layout.title} of the method {layout.methods[0]!r}"
        found = holds or "is no drafter of that kind"
        raise InputError(f"The method is {method!r}, but {source.name} {found}. Leave the method out.")
    return layout


def _built_in_layout(setup: Setup) -> type[Published] | None:
    """If a `method` asks for one, there must be one."""
    target = Target(setup.checkpoint, setup.target)
    layout = _module_in(target)
    if not layout and (method := setup.config.speculation.method):
        raise ModelError(
            f"The method is {method!r}, but {target.checkpoint.name} holds no multi-token module that Forerun can run. "
            "Many fine-tunes and GGUF files of Qwen3.5 and Qwen4 leave theirs out. Name a drafter, or drop the method."
        )
    return layout


def _module_in(target: Target) -> type[Published] | None:
    return next((each for each in LAYOUTS if each.is_built_into(target)), None)


def _fields(checkpoint: Checkpoint) -> Fields:
    return Fields(checkpoint.config, checkpoint.config_origin)
