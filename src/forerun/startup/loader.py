"""Where a worker's models run."""

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.spec import DrafterSpec, Host
from forerun.ops import Ops
from forerun.ops.platform import Memory
from forerun.ops.types import Storage
from forerun.paging.layout import CacheSizes
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner
from forerun.speculation.drafter import Drafter
from forerun.startup.profiling import graph_limits, scored_rows


class ModelLoader:
    """One device in this process. A subclass spreads the models over several."""

    def __init__(self, config: EngineConfig, ops: Ops) -> None:
        self.config = config
        self.ops = ops
        self.taps: tuple[int, ...] = ()
        """The hidden states that passes of the target will be asked for, so that their graphs are ready in time."""

    def scored_rows(self) -> int:
        """Most rows of logits in a step."""
        return scored_rows(self.config)

    def memory(self) -> Memory:
        """The memory that the target has to fit; of several, the tightest."""
        return self.ops.platform.memory()

    def load(self, checkpoint: Checkpoint, dtype: Storage, quantization: Storage | None, sizes: CacheSizes) -> Runner:
        ops, model = self.ops, load_model(checkpoint, self.ops, dtype, quantization)
        ops.platform.release_memory()  # which packing the weights left behind
        if not ops.graphs and (limits := graph_limits(ops, self.config, model.spec, sizes)):
            ops.graphs = ops.new_graphs(*limits)
        runner = Runner(model, KVCache(ops, model.spec, sizes, self.config.cache_dtype_for(dtype)))
        runner.warm_up(self.taps)
        return runner

    def load_drafter(self, spec: DrafterSpec, host: Host) -> Drafter:
        return spec.load(host)

    def load_draft_model(
        self, checkpoint: Checkpoint, dtype: Storage, quantization: Storage | None, sizes: CacheSizes
    ) -> Runner:
        self.taps = ()
        return ModelLoader.load(self, checkpoint, dtype, quantization, sizes)
