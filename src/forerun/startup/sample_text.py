"""The text on which passes are timed. Its rows choose experts as those of a real request would."""

from forerun.runtime.runner import Runner
from forerun.text.tokenizer import Tokenizer

_TEXT = (
    "The harbour was quiet that morning, so we took the early boat and talked about what to build next. "
    "First, read the file and count its lines; then write a short function that returns the 12 longest."
)


def use_sample_text(runner: Runner, tokenizer: Tokenizer) -> None:
    tokens = tokenizer.encode(_TEXT, add_special_tokens=False)
    runner.sample_text = [token for token in tokens if token < runner.model.spec.vocab_size] or runner.sample_text
