"""What does a pass cost at the shape of Qwen3.8-Flash-Next in int4, and do its n-gram tables take memory?

FORERUN_PACKED_GB=0 python benchmarks/qwen4.py --layers 4

The weights are random. The tables have their real size, in a sparse file that is deleted at the end.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from forerun import LLM, SamplingParams, checkpoints
from forerun.bench.machine import measure_bandwidth
from forerun.checkpoints.dummy import random_tensor
from forerun.checkpoints.tensors import FileTensors
from forerun.paging.layout import StateSlots
from forerun.runtime import loader
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.runner import Runner

CONFIG = {
    **{"model_type": "qwen4_exp_text", "dtype": "bfloat16", "vocab_size": 248_320, "eos_token_id": 248_044},
    **{"hidden_size": 2560, "num_attention_heads": 24, "partial_rotary_factor": 0.25, "rope_theta": 1e7},
    **{"linear_num_value_heads": 48, "output_gate_type": "sigmoid", "ple_layer_ids": [2], "indexer_kv_heads": 1},
    **{"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640},
    **{"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4},
}
HEADS, HEAD_ROWS, ROW_WIDTH, SHARDS = 16, 20_000_003, 160, 128
ROWS = (1, 2, 4, 8)


def write_tables(path: Path) -> None:
    constants = {
        "layer_multipliers": [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071],
        "ngram_heads_vocab_sizes": [HEAD_ROWS] * HEADS,
        "ngram_heads_offsets": range(0, HEADS * HEAD_ROWS, HEAD_ROWS),
    }
    rows = -(-HEADS * HEAD_ROWS // SHARDS)
    tensors = {name: ("I64", [len(each)], 8 * len(each)) for name, each in constants.items()}
    tensors |= {
        f"ngram_embedding.shard_{n}.weight": ("BF16", [rows, ROW_WIDTH], 2 * rows * ROW_WIDTH) for n in range(SHARDS)
    }
    header, end = {}, 0
    for name, (dtype, shape, size) in tensors.items():
        header[f"model.layers.1.ple.ple_embedding.{name}"] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end + size],
        }
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + np.concatenate([*constants.values()]).tobytes())
    os.truncate(path, 8 + len(text) + end)


class Tensors(FileTensors):
    """The file's n-gram tables, and random weights. A large matrix repeats its rows, which is quicker to draw."""

    def read(self, parts):
        return [self._random(part.name if part.shape[0] <= 512 else "", part.shape) for part in parts]

    @staticmethod
    def _random(name, shape):
        drawn = random_tensor(name, (min(shape[0], 2048), *shape[1:]), torch.bfloat16, torch.device("cpu"))
        return drawn[torch.arange(shape[0]) % len(drawn)]


def repeated(data: np.ndarray, count: int) -> np.ndarray:
    """Each copy begins on a line of the cache."""
    stride = data.size + -data.size % 64
    memory = np.empty(count * stride + 64, np.uint8)
    copies = memory[-memory.ctypes.data % 64 :][: count * stride].reshape(count, stride)[:, : data.size]
    copies[:] = data
    return copies


def copying_experts(pack):
    """Packs a layer's first expert, and gives each of the others a copy in memory of its own."""
    first = cache(lambda packer, matrix: packer._ops.export(pack(packer, matrix, 0)))

    @cache
    def copies(packer, matrix):
        return [repeated(each, matrix.experts) for each in first(packer, matrix)[1]]

    def pack_or_copy(packer, matrix, expert):
        if not matrix.experts:
            return pack(packer, matrix, expert)
        return packer._ops.adopt(first(packer, matrix)[0], [each[expert] for each in copies(packer, matrix)])

    return pack_or_copy


def measure(llm: LLM, runner: Runner, probe: str | None, repeats: int) -> None:
    model, random, resident = runner.model, np.random.default_rng(0), psutil.Process().memory_info

    def decode() -> float:
        params = SamplingParams(temperature=100, max_tokens=33, ignore_eos=True)  # so that no n-gram recurs
        times = llm.generate([random.integers(1000, size=8).tolist()], params, use_tqdm=False)[0].metrics
        return model.pass_bytes * 32 / (times.finished_time - times.first_token_time)

    def bandwidth() -> float:
        return float(subprocess.check_output(probe, shell=True)) * 1e9 if probe else measure_bandwidth(model.ops)

    def time_pass(rows: int, scored: bool) -> float:
        """A token and a chain of guesses. Random tokens choose their experts independently, the dearest case."""
        first, *others = random.integers(CONFIG["vocab_size"], size=rows).tolist()
        guesses = [Guess(token, (2 << place) - 1) for place, token in enumerate(others)]
        segment, started = Segment(range(4), 32, [first], guesses, state=StateSlots(0)), time.perf_counter()
        runner.run([segment], range(rows if scored else 0))
        runner.cache.commit(segment, range(rows - 1))
        return time.perf_counter() - started

    decode()
    print(f"A token reads {model.pass_bytes / 1e6:.0f} MB of {model.nbytes / 1e9:.2f} GB of weights.")
    for _ in range(repeats):
        ours, bare = decode(), bandwidth()
        print(f"{ours / 1e9:.1f} GB/s, {ours / bare:.0%} of the probe's; {resident().rss / 1e9:.3f} GB are resident")
    for name, scored, read in (("A pass", True, model.pass_bytes), ("Its layers", False, model.layer_bytes())):
        rounds = [[time_pass(rows, scored) for rows in ROWS] for _ in range(2 * repeats)]
        one, *more = (statistics.median(times) for times in zip(*rounds, strict=True))
        costs = ", ".join(f"{rows} rows cost {seconds / one:.2f}" for rows, seconds in zip(ROWS[1:], more, strict=True))
        print(f"{name}: {one * 1e3:.1f} ms at {read / one / 1e9:.1f} GB/s; {costs}")
    (ngrams,), before = model.parameters.ngrams.values(), resident().rss
    for numbers in random.integers(HEADS * HEAD_ROWS, size=(64, 256 * HEADS)):
        ngrams.read(numbers)
    print(f"The n-grams of {64 * 256:,} more tokens add {(resident().rss - before) / 1e6:.1f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--probe", help="a command that prints the memory's GB/s, in place of `forerun doctor`'s probe")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(Path(checkpoints.__file__).parent / "shapes/tokenizer", name, dirs_exist_ok=True))
        (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": arguments.layers}))
        write_tables(folder / "model.safetensors")
        print(f"The n-gram tables have {(folder / 'model.safetensors').stat().st_size / 2**30:.0f} GiB.")
        settings = {"speculative_model": None, "max_model_len": 256, "max_num_seqs": 1, "enable_prefix_caching": False}
        with (
            mock.patch.object(loader, "open_tensors", Tensors),
            mock.patch.object(loader._Packer, "_pack", copying_experts(loader._Packer._pack)),
            mock.patch.object(Runner, "warm_up", autospec=True) as warm_up,  # which only a GPU needs
            LLM(folder, quantization="int4", device="cpu", **settings) as llm,
        ):
            measure(llm, warm_up.call_args.args[0], arguments.probe, arguments.repeats)


if __name__ == "__main__":
    main()
