"""An install without a C++ compiler, in a process of its own in which the compiled trees cannot be imported."""

import json
import subprocess
import sys

import pytest

from forerun import LLM, SamplingParams

PROMPT = [5, 6, 7, 8] * 80
SCRIPT = """
import json, sys
sys.modules["forerun.speculation._trees"] = None
from forerun import LLM, SamplingParams

target, prompt, results = sys.argv[1], json.loads(sys.argv[2]), {}
for name, drafter in {"auto": "auto", "lookup": "[ngram]", "model": target}.items():
    exact = {"speculative_model_quantization": "none"} if name == "model" else {}
    with LLM(target, speculative_model=drafter, **exact) as llm:
        (output,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))
    sample = output.outputs[0]
    results[name] = list(sample.token_ids), output.speculation.drafted, output.speculation.accepted
print(json.dumps(results))
"""


@pytest.mark.slow
def test_auto_decodes_plainly_and_a_named_drafter_guesses_a_chain(tiny_target):
    command = [sys.executable, "-c", SCRIPT, str(tiny_target), json.dumps(PROMPT)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    with LLM(tiny_target, speculative_model=None) as llm:
        (plain,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))
    text, results = list(plain.outputs[0].token_ids), json.loads(ended.stdout)
    assert results["auto"] == [text, 0, 0]
    assert results["model"] == [text, 12, 12]  # after the first token, three passes of four guesses and one more
    assert results["lookup"][0] == text and results["lookup"][1] > 0
    assert ended.stderr.count("Decoding plainly: Forerun was installed without a C++ compiler") == 1
