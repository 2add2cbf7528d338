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
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8"], default="auto")
    parser.add_argument("--pieces", type=int, help="score only the first so many")
    arguments = parser.parse_args()
    settings = {"speculative_model": None, "kv_cache_dtype": arguments.kv_cache_dtype}
    for name in arguments.quantizations:
        with LLM(arguments.model, quantization=None if name == "none" else name, **settings) as llm:
            tokens = llm.engine.tokenizer.encode(arguments.text.read_text("utf-8"))
            pieces = [tokens[start : start + PIECE] for start in range(0, len(tokens) - PIECE + 1, PIECE)]
            params = SamplingParams(max_tokens=0, prompt_logprobs=0)
            outputs = llm.generate(pieces[: arguments.pieces], params, use_tqdm=False)
        scores = [
            output.prompt_logprobs[place][output.prompt_token_ids[place]].logprob
            for output in outputs
            for place in range(PIECE // 2 + 1, PIECE)
        ]
        print(f"{name}: {math.exp(-statistics.fmean(scores)):.4f} over {len(scores):,} tokens", flush=True)


if __name__ == "__main__":
    main()
