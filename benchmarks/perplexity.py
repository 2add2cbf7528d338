"""What does quantization cost? Perplexity of a text file, counted as llama.cpp's llama-perplexity counts it.

    python benchmarks/perplexity.py MODEL TEXT none int8 int4

The text is cut into pieces of 512 tokens, and each piece is scored from its 258th token on.
"""

import argparse
import math
import statistics
from pathlib import Path

from forerun import LLM, SamplingParams

PIECE = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("quantizations", nargs="+", choices=["none", "int8", "int4"])
    arguments = parser.parse_args()
    for name in arguments.quantizations:
        with LLM(arguments.model, speculative_model=None, quantization=None if name == "none" else name) as llm:
            tokens = llm.engine.tokenizer.encode(arguments.text.read_text("utf-8"))
            pieces = [tokens[start : start + PIECE] for start in range(0, len(tokens) - PIECE + 1, PIECE)]
            outputs = llm.generate(pieces, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
        scores = [
            output.prompt_logprobs[place][output.prompt_token_ids[place]].logprob
            for output in outputs
            for place in range(PIECE // 2 + 1, PIECE)
        ]
        print(f"{name}: {math.exp(-statistics.fmean(scores)):.4f} over {len(scores):,} tokens", flush=True)


if __name__ == "__main__":
    main()
