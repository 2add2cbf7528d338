"""One rank's part of a model."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from forerun.collectives import Group
from forerun.ops.types import Batch, Linear, Pages
from forerun.runtime.sharding import Shard
from forerun.runtime.transformer import Transformer


class ShardedTransformer(Transformer):
    """All ranks call each method together, with the same arguments. Only rank 0 gets a result."""

    def __init__(self, part: Transformer, group: Group) -> None:
        """`part` holds what a `ShardLoader` read."""
        self._group = group
        shards = [Shard(part.spec, rank, group.size) for rank in range(group.size)]
        self._vocabularies = [shard.span(part.spec.vocab_size) for shard in shards]
        self.own_spec = own = shards[group.rank].spec
        blocks = [
            replace(block, attention=replace(block.attention, heads=own.heads, kv_heads=own.kv_heads))
            for block in part.blocks
        ]
        super().__init__(part.spec, part.ops, part.embeddings, blocks, part.norm, part.output, part.positions)

    def rows(self, table: Linear, tokens: Tensor) -> Tensor:
        own = self._vocabularies[self._group.rank]
        rows = self.ops.embed(table, (tokens - own.start).clamp(0, own.stop - own.start - 1))
        for part, span in zip(self._group.gather(rows), self._vocabularies, strict=False):
            rows = torch.where((tokens >= span.start).to(rows.device)[:, None], part, rows)
        return rows

    def run(self, x: Tensor, pages: Pages, batch: Batch, layers: range | None = None) -> None:
        ops, add_up = self.ops, self._group.add_up
        for layer in range(len(self.blocks)) if layers is None else layers:
            block = self.blocks[layer]
            qkv = ops.linear(x, block.qkv, block.attention_norm)
            add_up(ops.linear(ops.attend(qkv, block.attention, pages, layer, batch), block.out), x)
            add_up(ops.linear(ops.linear(x, block.up, block.mlp_norm), block.down), x)

    def logits(self, x: Tensor) -> Tensor:
        widths = [span.stop - span.start for span in self._vocabularies]
        own = super().logits(x)
        if missing := max(widths) - own.shape[1]:
            own = functional.pad(own, (0, missing))
        parts = [part[:, :width] for part, width in zip(self._group.gather(own), widths, strict=False)]
        return torch.cat(parts, dim=1) if parts else own
