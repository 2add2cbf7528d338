"""Commands on a model that writes what a test tells it to."""

from functools import partial

from forerun.engine import Engine
from tests.server.scripted import ScriptedWorker


def script(monkeypatch, text):
    """Every answer is `text`. Returns the prompts that the model gets, as they come."""
    prompts = []

    class Worker(ScriptedWorker):
        def run(self, plan):
            self.text, self.stride = text, 3
            prompts.extend(self.tokenizer.decode(each.tokens, skip_special_tokens=False) for each in plan.admitted)
            return super().run(plan)

    monkeypatch.setattr("forerun.llm.Engine", partial(Engine, start_executor=Worker))
    return prompts
