"""DFlash 2: DFlash with convolutions around each branch, and a selector that rescores each row's best tokens."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.blockwise import BlockwiseDrafter
from forerun.drafters.published.dflash import DFlash, settings_of
from forerun.ops.operations import ConvolveBlocks
from forerun.ops.parameters import Part, Vector
from forerun.ops.program import Program
from forerun.ops.recording import Value, Weights, record


class SelectingDrafter(BlockwiseDrafter):
    """A node's children are among the best tokens of its row, and each gains a score for following the node's token."""

    kind: "DFlash2"

    def _head(self, states: Tensor) -> Tensor:
        """Each row's best logits, their tokens (which float32 holds exactly) and its state, side by side."""
        logits, tokens = super()._head(states).topk(self.kind.candidates)
        return torch.cat([logits, tokens.float(), self._network.run("selector", states)], dim=1)

    def _node_logits(self, rows: Tensor, previous: Sequence[int]) -> Tensor:
        count = self.kind.candidates
        logits, tokens, states = rows[:, :count], rows[:, count : 2 * count].long(), rows[:, 2 * count :]
        queries = self._run_on_tokens("predecessors", previous) * states
        keys = self._run_on_tokens("successors", tokens.flatten().tolist()).unflatten(0, tokens.shape)
        scores = logits + (keys * queries[:, None]).sum(2)
        return rows.new_full((len(rows), self.kind.draft_vocab_size), -math.inf).scatter_(1, tokens, scores)


class DFlash2(DFlash):
    title = "DFlash 2 drafter"
    architectures = ("DFlash2DraftModel",)
    speculators_types = ("dflash2",)
    drafter = SelectingDrafter

    def read(self, config: Fields) -> None:
        super().read(config)
        settings, vocab_size = settings_of(config), self.target.spec.vocab_size
        settings.allow_only("draft_vocab_size", [vocab_size])
        self.kernel_size = settings.size("conv_kernel_size", most=self.shape.size)
        self.groups, left = divmod(self.layers.hidden_size, settings.size("conv_group_size"))
        if left:
            raise settings.invalid("conv_group_size", f"a divisor of hidden_size ({self.layers.hidden_size})")
        self.selector_rank = settings.size("selector_rank")
        self.candidates = settings.size("selector_top_k", most=vocab_size)

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        return super().record(tensors) | {
            "selector": record(self.selector, self.layers.hidden_size),
            "predecessors": record(partial(self.codebook, "predecessor_codebook")),
            "successors": record(partial(self.codebook, "successor_codebook")),
        }

    def layer(self, weights: Weights, x: Value, index: int) -> Value:
        layers = self.layers
        attention, mlp = (partial(branch, weights, index=index) for branch in (layers.attention, layers.mlp))
        x += self.convolved(weights["attention_conv"], attention, layers.norm(weights, x, "input_layernorm"))
        return x + self.convolved(weights["mlp_conv"], mlp, layers.norm(weights, x, "post_attention_layernorm"))

    def convolved(self, weights: Weights, branch: Callable[[Value], Value], x: Value) -> Value:
        """The branch between two convolutions over the block. The dynamic parts of both kernels are made from `x`."""
        width, shape = self.kernel_size * self.groups, (2, self.kernel_size, x.span.width)
        dynamic = weights.linear(x, "kernel_projection", 2 * width).split(width, width)

        def convolve(side: int, x: Value) -> Value:
            base = Vector(Part(f"{weights.prefix}base_kernel", shape, (range(side, side + 1),)))
            return x.recording.add(x.span, ConvolveBlocks, x.columns, base, dynamic[side].columns, self.shape.size)

        return convolve(1, branch(convolve(0, x)))

    def selector(self, weights: Weights, x: Value) -> Value:
        normed = self.layers.norm(weights, x, "norm")
        return weights.linear(normed, "candidate_selector.hidden_projection", self.selector_rank)

    def codebook(self, name: str, weights: Weights) -> Value:
        return weights["candidate_selector"].embed(name, self.target.spec.vocab_size, self.selector_rank)
