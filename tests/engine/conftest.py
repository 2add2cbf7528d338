from functools import partial

import pytest

from forerun import LLM
from forerun.engine import Engine
from forerun.text.tokenizer import Tokenizer
from tests.simulated import SimulatedExecutor
from tests.tiny import EOS


@pytest.fixture(scope="session")
def tokenizer(tiny_target):
    return Tokenizer(tiny_target)


@pytest.fixture
def simulate(tiny_target, tokenizer, monkeypatch):
    """Make an `LLM` on a simulated executor. Given `says`, it answers every prompt with that text and then stops."""
    monkeypatch.setattr("forerun.checkpoints.checkpoint.Checkpoint.load_tokenizer", lambda *arguments: tokenizer)

    def make(says=None, model=tiny_target, pages=64, depth=0, context=512, **arguments):
        executor = SimulatedExecutor(pages, depth, context=context)
        if says is not None:
            script = [*tokenizer.encode(says), EOS]
            executor.next_token = lambda admission, text: script[(len(text) - admission.prompt_length) % len(script)]
        monkeypatch.setattr("forerun.llm.Engine", partial(Engine, start_executor=lambda *_: executor))
        return LLM(model, **arguments), executor

    return make
