"""Gemma 4's assistant: a few narrow layers that have no keys of their own, and attend to the target's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors
from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.base import Published
from forerun.drafters.published.stepwise import Node, StepwiseDrafter
from forerun.drafters.published.target import Target
from forerun.errors import InputError, ModelError
from forerun.families.gemma4 import Gemma4
from forerun.ops.operations import Attend
from forerun.ops.program import Program
from forerun.ops.recording import Stored, Value, Weights, record
from forerun.ops.replay import Replay
from forerun.ops.spans import CannotSplit
from forerun.ops.state import KeyValues, State
from forerun.ops.types import Batch
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.loader import pack_parameters
from forerun.runtime.model import KvSharingLayers, LayersPass, Model
from forerun.runtime.spec import ModelSpec, Storages
from forerun.speculation.sequence import SequenceState


class AssistantDrafter(StepwiseDrafter):
    """Every node stands at the position of the last token, and sees the text before that and no other node.

    It scores every token and then drops those outside its best clusters, so clusters save it no time.
    """

    kind: "Gemma4Assistant"

    def _run_roots(self, sequences: Sequence[SequenceState]) -> Tensor:
        _, features = self._text.take(sequences)
        return self._run([(sequence, sequence.tokens[-1]) for sequence in sequences], features)

    def _run_guesses(self, nodes: Sequence[Node], parents: Tensor) -> Tensor:
        return self._run([(sequence, path[-1]) for sequence, path, _ in nodes], self._network.run("carry", parents))

    def _run(self, rows: Sequence[tuple[SequenceState, int]], features: Tensor) -> Tensor:
        segments: list[Segment] = []
        for sequence, token in rows:
            chunk = sequence.chunk
            segments.append(Segment(chunk.pages, len(sequence.tokens) - 2, [], [Guess(token, 1)], chunk.window_pages))
        return self._attend(segments, features, self._network.target.cache.state)

    def _attend(self, segments: Sequence[Segment], features: Tensor, state: State) -> Tensor:
        network, target = self._network, self._network.target.model
        batch = network.batch(segments)  # its rows stand at the last key, which is one position too early
        x = network.run("enter", torch.cat([target.rows(target.embeddings, batch.tokens), features], dim=1))
        return self._layers(x, batch.replace(positions=batch.positions + 1), state)

    def _head(self, states: Tensor) -> Tensor:
        logits = super()._head(states)
        if self.kind.clusters is None:
            return logits
        scores = self._network.run("clusters", states)
        best = scores.topk(self.kind.kept_clusters).indices
        dropped = torch.ones_like(scores, dtype=torch.bool).scatter_(1, best, False)
        return logits.masked_fill_(dropped[:, self._clusters], -math.inf)

    def _timed_pass(self, rows: int) -> Tensor:
        features = torch.ones(rows, self.kind.target.spec.hidden_size, device=self._network.ops.device)
        return self._head(self._attend([Segment([0], 0, [0] * rows)], features, self._network.target.cache.scratch))

    @cached_property
    def _layers(self) -> LayersPass:
        design = self._network.design
        assert design.source
        return self._network.target.model.attach(_Layers(design.source, self.kind.target.checkpoint, design.storages))

    @cached_property
    def _clusters(self) -> Tensor:
        assert self.kind.clusters is not None
        return self.kind.clusters.to(self._network.ops.device)


@dataclass(frozen=True)
class _Layers(KvSharingLayers):
    target: Checkpoint
    storages: Storages

    def load(self, model: Model) -> LayersPass:
        config = Fields(self.checkpoint.config, self.checkpoint.config_origin)
        kind = Gemma4Assistant(self.checkpoint.name, config, Target(self.target, model.spec.part(0, 1)))
        program, caches = kind.record_body(model.spec), kind.caches_in(model.spec).values()
        tensors = open_tensors(self.checkpoint, getattr(torch, self.storages.router))
        parameters = pack_parameters(program.parameters, tensors, model.ops, self.storages)
        replay = Replay(model.ops, program, parameters, model.add_up)

        def run(x: Tensor, batch: Batch, state: State) -> Tensor:
            return replay.run(
                [x], batch, State({_seen(each.kind): state.pages[each.kind] for each in caches}, {})
            ).output

        return run


class Gemma4Assistant(Published):
    name, title, methods = "assistant", "Gemma 4 assistant", ("mtp",)
    architectures = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
    drafter = AssistantDrafter
    self_loaded = ("body",)
    unused = (r"^masked_embedding\.", r"^lm_head\.", r"^embed_tokens\.")
    layers: Gemma4
    clusters: Tensor | None = None
    """For each token, if it scores only those of its best few."""

    def read(self, config: Fields) -> None:
        spec, family, text = self.target.spec, self.target.family, config.section("text_config")
        if not isinstance(family, Gemma4):
            raise self.foreign(f"it reads the cache of a Gemma 4, and this is a {spec.family}")
        text.allow_only("hidden_size_per_layer_input", [0])
        text.allow_only("enable_moe_block", [False])
        text.allow_only("use_double_wide_mlp", [False])
        self.layers = layers = self.read_layers(Gemma4, text, num_kv_shared_layers=0, hidden_size_per_layer_input=0)
        layers.unshared = 0
        self.match("hidden size", config.size("backbone_hidden_size", 1536), spec.hidden_size)
        self.match("vocabulary size", layers.vocab_size, spec.vocab_size)
        self.taps = (spec.layers,)
        for layer_type, index in layers.last_stored.items():
            if layer_type not in family.last_stored:
                raise self.foreign(f"it reads a layer with {layer_type}, and this one has none")
            own, theirs = layers.layer_heads[index], family.layer_heads[family.last_stored[layer_type]]
            self.match(f"number of key heads in {layer_type}", own[0], theirs[0])
            self.match(f"width of a head in {layer_type}", own[1], theirs[1])
        self._read_layers = {index: family.last_stored[each] for each, index in layers.last_stored.items()}
        self.output = "model.embed_tokens" if config.flag("tie_word_embeddings", True) else "lm_head"
        self.cluster_count = config.size("num_centroids", 2048) if config.flag("use_ordered_embeddings") else 0
        if self.cluster_count:
            self.kept_clusters = config.size("centroid_intermediate_top_k", 32, most=self.cluster_count)
            if spec.vocab_size % self.cluster_count:
                raise config.invalid("num_centroids", f"a divisor of vocab_size ({spec.vocab_size})")
        if self.target.ranks > 1:
            self._check_split(self.target.ranks)

    def caches_in(self, part: ModelSpec) -> dict[int, Stored]:
        """By the last of its own layers of each type, what that type attends to in a rank's part of the target."""
        attends = [each for each in part.body.operations if isinstance(each, Attend)]
        return {own: Stored(attends[read].kind, attends[read].layer) for own, read in self._read_layers.items()}

    def _check_split(self, ranks: int) -> None:
        try:
            self.record_body(self.target.spec.part(0, ranks))
        except CannotSplit as error:
            raise InputError(
                f"tensor_parallel_size is {ranks}, which does not divide {error} of {self.source}. The assistant reads "
                "the target's cache, and must be split like it. Use fewer ranks, or another drafter."
            ) from None

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        spec, width = self.target.spec, self.layers.hidden_size
        programs = {
            "features": record(lambda _, x: self.target.last_norm(x), spec.hidden_size),
            "enter": record(self.enter, 2 * spec.hidden_size),
            "body": self.record_body(spec),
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

    def enter(self, weights: Weights, x: Value) -> Value:
        token, feature = x.split(*[self.target.spec.hidden_size] * 2)
        inputs = [token * self.target.embedding_factor, feature]
        return weights.project_joined(inputs, {"pre_projection": self.layers.hidden_size})[0]

    def record_body(self, part: ModelSpec) -> Program:
        def body(weights: Weights, x: Value) -> Value:
            for index, (kind, layer) in self.caches_in(part).items():
                weights.recording.stored[index] = Stored(_seen(kind), layer)
            for index in range(self.layers.layers):
                own = weights[f"model.layers.{index}"]
                x = own.scale(self.layers.layer(own, x, index), "layer_scalar", 1)
            return self.layers.norm(weights, x, "model.norm")

        return record(body, self.layers.hidden_size, rank=part.rank)


def _seen(kind: KeyValues) -> KeyValues:
    """A window counts the row's own position, for which there is no key yet."""
    return replace(kind, window=kind.window and max(kind.window - 1, 1))
