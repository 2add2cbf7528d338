"""From a new process to the first token, then decoding speed and peak memory: Forerun and transformers in turn.

python benchmarks/start.py HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import argparse
import resource
import subprocess
import sys
import time

MESSAGES = [{"role": "user", "content": "Explain in a few sentences how a bicycle's gears work."}]
TOKENS = 33


def forerun(model: str, drafter: str | None) -> tuple[list[float], str]:
    from forerun import LLM, SamplingParams

    llm = LLM(model, speculative_model=drafter)
    prompt = llm.template.encode(MESSAGES)
    updates = llm.stream(prompt, SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True))
    info = llm.engine.info
    weights = f" ({(info.weight_bytes + info.draft_weight_bytes) / 1e6:.0f} MB of weights)"
    return [time.time() for update in updates for _ in update.token_ids], weights


def transformers(model: str, dtype: str) -> tuple[list[float], str]:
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
    loaded.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS, streamer=Clock())
    return times[1:], ""  # the first call is for the prompt


ENGINES = {
    "forerun, plain": lambda model: forerun(model, None),
    "forerun, default": lambda model: forerun(model, "auto"),
    "transformers, bfloat16": lambda model: transformers(model, "bfloat16"),
    "transformers, float32": lambda model: transformers(model, "float32"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="already downloaded")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, began = arguments.child
        times, weights = ENGINES[name](arguments.model)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
        print(
            f"{name:23} first token {times[0] - float(began):5.1f} s, then {(TOKENS - 1) / (times[-1] - times[0]):5.2f}"
            f" tokens/s; peak {peak / 1e6:.0f} MB{weights}"
        )
        return
    for name in list(ENGINES) * arguments.repeats:
        command = [sys.executable, __file__, arguments.model, "--child", name, str(time.time())]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
