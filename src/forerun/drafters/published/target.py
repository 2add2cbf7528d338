"""The target as a published drafter knows it: the sizes that it must match, and the weights that it borrows."""

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.families.gemma3 import Gemma3
from forerun.ops import operations as op
from forerun.ops.parameters import Matrix, Vector
from forerun.ops.recording import Span, Value, Weights
from forerun.runtime.spec import ModelSpec


class Target:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, ranks: int = 1) -> None:
        self.checkpoint = checkpoint
        self.spec = spec
        self.ranks = ranks
        """How many processes it is split among."""
        self.family = family = spec.definition
        self.embedding_factor = family.rounded_root(spec.hidden_size) if isinstance(family, Gemma3) else 1.0
        """What its embedding module, as transformers has it, multiplies the rows of its table by."""

    def embed(self, weights: Weights) -> Value:
        """The rows of its table, without any factor that its family puts on them."""
        return weights.recording.add(Span.of(self.spec.hidden_size), op.Embed, self.spec.embeddings)

    def last_norm(self, x: Value) -> Value:
        return x.recording.add(x.span, op.Normalize, x.columns, self.spec.last_norm, x.span.width)

    def logits(self, x: Value) -> Value:
        """The product with its output layer alone."""
        return x.recording.add(Span.of(self.spec.vocab_size), op.MatMul, x.columns, self.spec.output)


def lent_by(spec: ModelSpec) -> list[Matrix | Vector]:
    """What a drafter's programs may name of a target's. It is in the same order for each rank's part."""
    norm = spec.last_norm
    return [spec.embeddings, spec.output, *filter(None, (norm.weight, norm.bias) if norm else ())]
