"""What does a pass cost at the shape of Qwen3.8-Flash-Next in int4, and do its n-gram tables take memory?

It has four layers, with random weights. The tables have their real size, in a sparse file that is deleted at the end.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.parts.passes import median_ms
from benchmarks.processes import temporary_folder
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table
from forerun import LLM, SamplingParams, checkpoints
from forerun.checkpoints.dummy import random_tensor
from forerun.checkpoints.tensors import FileTensors
from forerun.paging.layout import StateSlots
from forerun.runtime import loader
from forerun.runtime.batch import Guess, Segment
from forerun.runtime.runner import Runner

CONFIG = {
    **{"model_type": "qwen4_exp_text", "dtype": "bfloat16", "vocab_size": 248_320, "eos_token_id": 248_044},
    **{"num_hidden_layers": 4, "hidden_size": 2560, "num_attention_heads": 24},
    **{"partial_rotary_factor": 0.25, "rope_theta": 1e7},
    **{"linear_num_value_heads": 48, "output_gate_type": "sigmoid", "ple_layer_ids": [2], "indexer_kv_heads": 1},
    **{"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640},
    **{"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4},
}
HEADS, HEAD_ROWS, ROW_WIDTH, SHARDS = 16, 20_000_003, 160, 128
ROWS = (1, 4, 8)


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

    def read(self, parts: Sequence[Any]) -> list[torch.Tensor]:
        return [self._random(part.name if part.shape[0] <= 512 else "", part.shape) for part in parts]

    @staticmethod
    def _random(name: str, shape: Sequence[int]) -> torch.Tensor:
        drawn = random_tensor(name, (min(shape[0], 2048), *shape[1:]), torch.bfloat16, torch.device("cpu"))
        return drawn[torch.arange(shape[0]) % len(drawn)]


def repeated(data: np.ndarray, count: int) -> np.ndarray:
    """Each copy begins on a line of the cache."""
    stride = data.size + -data.size % 64
    memory = np.empty(count * stride + 64, np.uint8)
    copies = memory[-memory.ctypes.data % 64 :][: count * stride].reshape(count, stride)[:, : data.size]
    copies[:] = data
    return copies


def copying_experts(pack: Callable[..., Any]) -> Callable[..., Any]:
    """Packs a layer's first expert, and gives each of the others a copy in memory of its own."""
    first = cache(lambda packer, matrix: packer._ops.export(pack(packer, matrix, 0)))

    @cache
    def copies(packer: Any, matrix: Any) -> list[np.ndarray]:
        return [repeated(each, matrix.experts) for each in first(packer, matrix)[1]]

    def pack_or_copy(packer: Any, matrix: Any, expert: int) -> Any:
        if not matrix.experts:
            return pack(packer, matrix, expert)
        return packer._ops.adopt(first(packer, matrix)[0], [each[expert] for each in copies(packer, matrix)])

    return pack_or_copy


def measure(settings: Settings, model: str) -> Figures:
    engine = {"speculative_model": None, "max_model_len": 256, "max_num_seqs": 1, "enable_prefix_caching": False}
    with temporary_folder(settings.scratch) as folder:
        shutil.copytree(Path(checkpoints.__file__).parent / "shapes/tokenizer", folder, dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        write_tables(folder / "model.safetensors")
        with (
            mock.patch.dict(os.environ, FORERUN_PACKED_GB="0"),
            mock.patch.object(loader, "open_tensors", Tensors),
            mock.patch.object(loader._Packer, "_pack", copying_experts(loader._Packer._pack)),
            mock.patch.object(Runner, "warm_up", autospec=True) as warm_up,  # which only a GPU needs
            LLM(folder, quantization="int4", device="cpu", **engine) as llm,
        ):
            figures = _time(llm, warm_up.call_args.args[0], settings)
        return figures | {"tables_gb": (folder / "model.safetensors").stat().st_size / 1e9}


def _time(llm: LLM, runner: Runner, settings: Settings) -> Figures:
    model, random = runner.model, np.random.default_rng(0)

    def time_pass(rows: int, scored: bool) -> float:
        """A token and a chain of guesses. Random tokens choose their experts independently, the dearest case."""
        first, *others = random.integers(CONFIG["vocab_size"], size=rows).tolist()
        guesses = [Guess(token, (2 << place) - 1) for place, token in enumerate(others)]
        segment, began = Segment(range(4), 32, [first], guesses, state=StateSlots(0)), time.perf_counter()
        runner.run([segment], range(rows if scored else 0))
        runner.cache.commit(segment, range(rows - 1))
        return time.perf_counter() - began

    # This fills the cache. At such a temperature no n-gram recurs.
    llm.generate([list(range(8))], SamplingParams(temperature=100, max_tokens=33, ignore_eos=True), use_tqdm=False)
    figures: Figures = {}
    for name, read in (("pass", model.pass_bytes), ("layers", model.layer_bytes())):
        times = median_ms(partial(time_pass, scored=name == "pass"), ROWS, settings)
        figures[name] = {"ms": times, "gb_per_second": read / times["1"] / 1e6}
    return figures | {"weights_gb": model.nbytes / 1e9, "resident_gb": psutil.Process().memory_info().rss / 1e9}


def _table(results: Results) -> str:
    def cells(own: Figures) -> list[str]:
        return [*(number(own["ms"][str(rows)]) for rows in ROWS), number(own["gb_per_second"])]

    ((_, figures),) = results
    names = {"pass": "A pass", "layers": "Without the output layer"}
    text = table(
        ["Four layers", "1 row, ms", *(f"{rows} rows" for rows in ROWS[1:]), "1 row, GB/s"],
        [[name, *(cells(figures[key]) if figures else [MISSING])] for key, name in names.items()],
    )
    if not figures:
        return text
    resident, weights, tables = (number(figures[f"{key}_gb"]) for key in ("resident", "weights", "tables"))
    return f"{text}\n\nIt keeps {resident} GB resident, with {weights} GB of weights and {tables} GB of n-gram tables."


PART = Part("qwen4", [Unit("Qwen3.8-Flash-Next's shape", "int4", measure)], {"qwen4": _table})
