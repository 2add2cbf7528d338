"""Loads a worker's models onto the ranks."""

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.model_spec import DraftModelSpec
from forerun.drafters.spec import DrafterSpec, Host
from forerun.errors import ModelError
from forerun.ops import Ops
from forerun.ops.platform import Memory
from forerun.ops.types import Storage
from forerun.paging.layout import CacheSizes
from forerun.parallel.asynchronous.drafter import AsyncDrafter
from forerun.parallel.child import Child
from forerun.parallel.follower import LoadRequest
from forerun.parallel.leader import load_on_ranks
from forerun.parallel.ranks import Ranks
from forerun.parallel.remote import Lost
from forerun.runtime.runner import Runner
from forerun.speculation.drafter import Drafter
from forerun.startup.loader import ModelLoader


class ParallelLoader(ModelLoader):
    def __init__(self, config: EngineConfig, ops: Ops, ranks: Ranks, drafting: Child | None = None) -> None:
        """`drafting` is a `DraftingProcess` that has been told to prepare."""
        super().__init__(config, ops)
        self._ranks = ranks
        self._drafting = drafting

    def memory(self) -> Memory:
        return self._ranks.memory if self._ranks.followers else super().memory()

    def load(self, checkpoint: Checkpoint, dtype: Storage, quantization: Storage | None, sizes: CacheSizes) -> Runner:
        if not self._ranks.followers:
            return super().load(checkpoint, dtype, quantization, sizes)
        request = LoadRequest(checkpoint, dtype, quantization, sizes, self.config.cache_dtype_for(dtype))
        runner = load_on_ranks(request, self.config, self.ops, self._ranks)
        runner.warm_up(self.taps)
        return runner

    def load_drafter(self, spec: DrafterSpec, host: Host) -> Drafter:
        if self._drafting is None or not isinstance(spec, DraftModelSpec):
            return super().load_drafter(spec, host)
        try:
            self._drafting.result()
            self._drafting.start("load", spec, host.runner.model.spec.vocab_size, host.sizes)
            return AsyncDrafter(self._drafting, self.config.speculation.shape)
        except Lost as lost:
            raise ModelError(f"The asynchronous drafter {lost}, before {spec.source.name} had loaded.") from None

    def load_draft_model(
        self, checkpoint: Checkpoint, dtype: Storage, quantization: Storage | None, sizes: CacheSizes
    ) -> Runner:
        if self.config.speculation.draft_tensor_parallel_size == 1:
            return super().load_draft_model(checkpoint, dtype, quantization, sizes)
        self.taps = ()
        return self.load(checkpoint, dtype, quantization, sizes)
