"""Adding a drafter takes one file and one line. The file here is the one that docs/contributing.md shows."""

import re
from pathlib import Path

import pytest

from forerun import LLM, SamplingParams
from forerun.drafters import registry
from forerun.errors import InputError
from tests.scripted import guessing_pays

PAGE = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text(encoding="utf-8")
# The bias leaves two tokens, so the text repeats itself whatever the random model thinks.
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=60, ignore_eos=True, logit_bias={7: 100, 8: 100})


@pytest.fixture
def register():
    """Adds the manual's drafter at the start of one of the registry's lists."""
    namespace, before = {}, [(kinds, list(kinds)) for kinds in (registry.KINDS, registry.AUTO)]
    exec(re.search(r"## Adding a drafter.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], namespace)
    yield lambda kinds: kinds.insert(0, namespace["BigramSpec"])
    for kinds, original in before:
        kinds[:] = original


@pytest.mark.parametrize(("kinds", "model"), [("KINDS", "[bigram]"), ("AUTO", "auto")])
def test_the_manuals_drafter_gains_tokens_and_leaves_the_text_alone(tiny_target, register, kinds, model):
    register(getattr(registry, kinds))
    with LLM(tiny_target, speculative_model=None) as plain:
        (expected,) = plain.generate([[5, 6]], PARAMS)
    with guessing_pays(), LLM(tiny_target, speculative_config={"model": model, "lookup": False}) as llm:
        (output,) = llm.generate([[5, 6]], PARAMS)
    assert output.outputs == expected.outputs
    assert output.speculation.accepted_by_drafter["bigram"] > 5


def test_a_new_kind_refuses_another_kinds_setting(tiny_target, register):
    register(registry.KINDS)
    with pytest.raises(InputError, match=r"exit_layer is for a head, which \[bigram\] is not"):
        LLM(tiny_target, speculative_config={"model": "[bigram]", "exit_layer": 1})
