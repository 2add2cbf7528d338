"""DSpark: DFlash whose rows each guess the next token, with a bias on their logits from the token before."""

from typing import ClassVar

from forerun.checkpoints.tensors import TensorSource
from forerun.config.model_fields import Fields
from forerun.drafters.published.dflash import DFlash
from forerun.ops.program import Program
from forerun.ops.recording import Value, Weights, record


class DSpark(DFlash):
    name, title, methods = "dspark", "DSpark drafter", ("dspark", "dflash")  # DeepSpec saves its DFlash in this layout
    architectures = ("Qwen3DSparkModel",)
    speculators_types: ClassVar[tuple[str, ...]] = ("dspark",)
    unused = (*DFlash.unused, r"^confidence_head\.")  # the controller learns the chances itself
    predicts_next = True

    def read(self, config: Fields) -> None:
        super().read(config)
        self.markov_rank = config.size("markov_rank", 256 if self.from_speculators else None, least=0)
        if self.markov_rank:
            config.allow_only("markov_head_type", ["vanilla"])

    def record(self, tensors: TensorSource) -> dict[str, Program]:
        return super().record(tensors) | ({"bias": record(self.bias)} if self.markov_rank else {})

    def bias(self, weights: Weights) -> Value:
        head = weights["markov_head"]
        previous = head.embed("markov_w1", self.target.spec.vocab_size, self.markov_rank)
        return head.linear(previous, "markov_w2", self.draft_vocab_size)
