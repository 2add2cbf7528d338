"""From a new process to the first token, then decoding speed and peak memory: Forerun and transformers in turn.

Each engine starts twice in a row. Forerun's first start finds an empty cache, in a temporary folder.

python benchmarks/start.py HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

MESSAGES = [{"role": "user", "content": "Explain in a few sentences how a bicycle's gears work."}]


def forerun(model: str, tokens: int, drafter: str | None) -> tuple[list[float], str]:
    from forerun import LLM, SamplingParams

    llm = LLM(model, speculative_model=drafter)
    prompt = llm.template.encode(MESSAGES)
    updates = llm.stream(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
    info = llm.engine.info
    weights = f" ({(info.weight_bytes + info.draft_weight_bytes) / 1e6:.0f} MB of weights)"
    return [time.time() for update in updates for _ in update.token_ids], weights


def transformers(model: str, tokens: int, dtype: str) -> tuple[list[float], str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.generation import BaseStreamer

    times = []

    class Clock(BaseStreamer):
        def put(self, value: object) -> None:
            times.append(time.time())

        def end(self) -> None:
            pass

    tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True)
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, local_files_only=True)
    loaded.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, streamer=Clock())
    return times[1:], ""  # the first call is for the prompt


ENGINES = {
    "plain": (forerun, None),
    "default": (forerun, "auto"),
    "transformers-bfloat16": (transformers, "bfloat16"),
    "transformers-float32": (transformers, "float32"),
}


def run_child(model: str, tokens: int, name: str, label: str, began: str) -> None:
    engine, setting = ENGINES[name]
    times, weights = engine(model, tokens, setting)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    print(
        f"{label:32} first token {times[0] - float(began):5.1f} s, then {(tokens - 1) / (times[-1] - times[0]):5.2f}"
        f" tokens/s; peak {peak / 1e6:.0f} MB{weights}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="already downloaded")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--starts", type=int, default=2, help="of each engine, in a row")
    parser.add_argument("--tokens", type=int, default=33)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        run_child(arguments.model, arguments.tokens, *arguments.child)
        return
    for name in arguments.engines:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, arguments.model, "--tokens", str(arguments.tokens), "--child", name]
            environment = os.environ | {"FORERUN_CACHE": cache}
            for start in range(1, arguments.starts + 1):
                child = [*command, f"{name}, start {start}", str(time.time())]
                subprocess.run(child, check=True, stderr=subprocess.DEVNULL, env=environment)


if __name__ == "__main__":
    main()
