"""Log-probabilities to report."""

from torch import Tensor

from forerun.errors import GenerationError
from forerun.step import TokenLogprobs

NOT_FINITE = (
    "The model's logits are not finite. Its weights may be damaged, or too large for float16: try dtype='bfloat16'."
)


def token_logprobs(logits: Tensor, token: int, alternatives: int) -> TokenLogprobs:
    """From one row of raw logits. Rows go one at a time, so that no value depends on the batch."""
    # A GPU orders the sum by the row's alignment, which under an odd vocabulary depends on its place in the batch.
    logprobs = logits.clone().log_softmax(0)
    chosen = logprobs[token]
    if chosen.isnan():
        raise GenerationError(NOT_FINITE)
    top = logprobs.topk(alternatives)
    likeliest = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return TokenLogprobs(float(chosen), int((logprobs > chosen).sum()) + 1, likeliest)
