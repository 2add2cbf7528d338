"""Gemma 4's assistant: a few narrow layers that have no keys of their own, and attend to the target's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.base import Published
from forerun.drafters.published.stepwise import Node, StepwiseDrafter
from forerun.errors import ModelError
from forerun.families.gemma4 import Gemma4
from forerun.ops.operations import Attend
from forerun.ops.program import Program
from forerun.ops.recording import Stored, Value, Weights, record
from forerun.ops.state import State
from forerun.runtime.batch import Guess, Segment
from forerun.speculation.sequence import SequenceState
from forerun.speculation.tree import Path


class AssistantDrafter(StepwiseDrafter):
    """Every node stands at the position of the last token, and sees the text before that and no other node."""

    kind: "Gemma4Assistant"

    def _run_roots(self, sequences: Sequence[SequenceState]) -> Tensor:
        _, features = self._text.take(sequences)
        return self._run([(sequence, sequence.tokens[-1]) for sequence in sequences], features)

    def _run_guesses(self, nodes: Sequence[tuple[SequenceState, Path, Node]], parents: Tensor) -> Tensor:
        return self._run([(sequence, path[-1]) for sequence, path, _ in nodes], self._network.run("carry", parents))

    def _run(self, rows: Sequence[tuple[SequenceState, int]], features: Tensor) -> Tensor:
        segments: list[Segment] = []
        for sequence, token in rows:
            chunk = sequence.chunk
            segments.append(Segment(chunk.pages, len(sequence.tokens) - 2, [], [Guess(token, 1)], chunk.window_pages))
        batch = self._network.batch(segments)  # its rows end at the last key, which is one position too early
        state = self._borrow(self._network.target_cache.state)
        return self._network.run("body", features, replace(batch, positions=batch.positions + 1), state)

    def _head(self, states: Tensor) -> Tensor:
        logits = super()._head(states)
        if self.kind.clusters is None:
            return logits
        scores = self._network.run("clusters", states)
        best = scores.topk(self.kind.kept_clusters).indices
        dropped = torch.ones_like(scores, dtype=torch.bool).scatter_(1, best, False)
        return logits.masked_fill_(dropped[:, self._clusters], -math.inf)

    def _timed_state(self) -> State:
        return self._borrow(self._network.target_cache.scratch)

    def _borrow(self, state: State) -> State:
        return State({own.kind: state.pages[theirs.kind] for own, theirs in self.kind.caches.values()}, {})

    @cached_property
    def _clusters(self) -> Tensor:
        assert self.kind.clusters is not None
        return self.kind.clusters.to(self._network.ops.device)


class Gemma4Assistant(Published):
    name, title, methods = "assistant", "Gemma 4 assistant", ("mtp",)
    architectures = ("Gemma4AssistantForCausalLM",)
    drafter = AssistantDrafter
    unused = (r"^masked_embedding\.", r"^lm_head\.", r"^embed_tokens\.")
    shares_cache = True
    layers: Gemma4
    clusters: Tensor | None = None
    """For each token, if it scores only those of its best few."""

    def read(self, config: Fields) -> None:
        spec, family, text = self.target.spec, self.target.family, config.section("text_config")
        if not isinstance(family, Gemma4):
            raise self.foreign(f"it reads the cache of a Gemma 4, and this is a {spec.family}")
        for key, only in (("hidden_size_per_layer_input", 0), ("enable_moe_block", 0), ("use_double_wide_mlp", 0)):
            text.allow_only(key, [only])
        self.layers = layers = self.read_layers(Gemma4, text, num_kv_shared_layers=0, hidden_size_per_layer_input=0)
        layers.unshared = 0
        self.match("hidden size", config.size("backbone_hidden_size", 1536), spec.hidden_size)
        self.match("vocabulary size", layers.vocab_size, spec.vocab_size)
        self.taps, self.input_scale = (spec.layers,), family.rounded_root(spec.hidden_size)
        self.caches = {index: self._cache_for(family, index) for index in layers.last_stored.values()}
        """By the last of its layers of each type: the target's cache as it sees it, and as the target does."""
        self.output = "model.embed_tokens" if config.flag("tie_word_embeddings", True) else "lm_head"
        self.cluster_count = config.size("num_centroids", 2048) if config.flag("use_ordered_embeddings") else 0
        if self.cluster_count:
            self.kept_clusters = config.size("centroid_intermediate_top_k", 32, most=self.cluster_count)
            if spec.vocab_size % self.cluster_count:
                raise config.invalid("num_centroids", f"a divisor of vocab_size ({spec.vocab_size})")

    def _cache_for(self, family: Gemma4, index: int) -> tuple[Stored, Stored]:
        layer_type = self.layers.layer_types[index]
        if layer_type not in family.last_stored:
            raise self.foreign(f"it reads a layer with {layer_type}, and this one has none")
        attends = [each for each in self.target.spec.body.operations if isinstance(each, Attend)]
        kind, layer = attends[family.last_stored[layer_type]].kind, attends[family.last_stored[layer_type]].layer
        self.match(f"number of key heads in {layer_type}", self.layers.layer_heads[index][0], kind.kv_heads)
        self.match(f"width of a head in {layer_type}", self.layers.layer_heads[index][1], kind.head_dim)
        # A window counts the row's own position, for which there is no key yet.
        return Stored(replace(kind, window=kind.window and max(kind.window - 1, 1)), layer), Stored(kind, layer)

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        spec, width = self.target.spec, self.layers.hidden_size
        programs = {
            "features": record(lambda _, x: self.target.last_norm(x), spec.hidden_size),
            "body": record(self.body, spec.hidden_size),
            "carry": record(lambda weights, x: weights.linear(x, "post_projection", spec.hidden_size), width),
            "head": record(lambda weights, x: weights.linear(x, self.output, spec.vocab_size), width),
        }
        if count := self.cluster_count:
            order = tensors.integers("masked_embedding.token_ordering", spec.vocab_size)
            if not torch.equal(order.sort().values, torch.arange(spec.vocab_size)):
                raise ModelError(f"token_ordering in {self.source} does not list each token once. Download it again.")
            self.clusters = order.argsort() // (spec.vocab_size // count)
            programs["clusters"] = record(lambda w, x: w.linear(x, "masked_embedding.centroids", count), width)
        return programs

    def body(self, weights: Weights, x: Value) -> Value:
        layers, token = self.layers, self.target.embed(weights) * self.input_scale
        weights.recording.stored |= {index: own for index, (own, _) in self.caches.items()}
        (x,) = weights.project_joined([token, x], {"pre_projection": layers.hidden_size})
        for index in range(layers.layers):
            layer = weights[f"model.layers.{index}"]
            x = layer.scale(layers.layer(layer, x, index), "layer_scalar", 1)
        return layers.norm(weights, x, "model.norm")
