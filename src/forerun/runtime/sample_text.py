"""The text on which passes are timed. Its rows choose experts as those of a real request would."""

from forerun.runtime.runner import Runner
from forerun.text.tokenizer import Tokenizer

_TEXT = (
    "The harbour was quiet that morning, so we took the early boat and talked about what to build next. "
    "First, read the file and count its lines; then write a short function that returns the 12 longest."
)


def sample_tokens(tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    return [token for token in tokenizer.encode(_TEXT, add_special_tokens=False) if token < vocab_size]


def use_sample_text(runner: Runner, tokenizer: Tokenizer) -> None:
    runner.sample_text = sample_tokens(tokenizer, runner.model.spec.vocab_size) or runner.sample_text
