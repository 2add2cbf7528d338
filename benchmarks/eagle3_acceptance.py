"""Forerun's acceptance by depth with the drafter of `train_eagle3.py`, against that of speculators on the same texts.

The package guessed at every position. A step starts where the last one ended, so its guesses are walked likewise.

    python benchmarks/eagle3_acceptance.py FOLDER
"""

import json
import sys
from collections import Counter
from pathlib import Path

from forerun import LLM, SamplingParams

DEPTH = 3


def count(steps, prompt, length):
    """For each depth, the share of the steps whose chain was accepted that far. `steps` gives the tokens of each."""
    accepted, written = Counter(), prompt + 1
    for tokens in steps:
        if written + DEPTH < length:  # later chains are cut short
            accepted.update(range(tokens))
        written += tokens
    return accepted


def their_steps(text):
    tokens, written = text["tokens"], text["prompt"] + 1
    while written + DEPTH < len(tokens):
        right = [text["guesses"][depth][written - 2] == tokens[written + depth] for depth in range(DEPTH)]
        yield (gained := 1 + [*right, False].index(False))
        written += gained


def our_steps(llm, text):
    prompt, answer = text["tokens"][: text["prompt"]], text["tokens"][text["prompt"] :]
    params = SamplingParams(temperature=0, max_tokens=len(answer), ignore_eos=True)
    steps = [update.token_ids for update in llm.stream(prompt, params, trace=True) if update.token_ids]
    assert [token for step in steps for token in step] == answer, "the target wrote another text"
    return map(len, steps[1:])


def show(name, steps):
    total = sum((count(steps(text), text["prompt"], len(text["tokens"])) for text in texts), Counter())
    print(name, f"{total[0]} steps:", *(f"{total[depth] / total[0]:.1%}" for depth in range(1, DEPTH + 1)), flush=True)


folder = Path(sys.argv[1])
texts = json.loads((folder / "held_out.json").read_text())
show("speculators", their_steps)
for quantization in ("none", "int8"):
    settings = {"shape": [1] * DEPTH, "quantization": quantization}
    with LLM(folder, dtype="float32", max_model_len=256, speculative_config=settings) as llm:
        show(f"Forerun, {quantization}", lambda text, llm=llm: our_steps(llm, text))
