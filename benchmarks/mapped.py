"""Times passes, in turn, over weights that were just packed and over the same weights from the cache.

It leaves the model in the cache. "small pages" is what a mapped file would give if Forerun did not see to huge ones,
and "copied" is what it does where a file cannot have them.

python benchmarks/mapped.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quantization int4
"""

import argparse
import mmap
import os
import time
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

from forerun.checkpoints.cache import huge_pages
from forerun.checkpoints.cache.folder import LIMIT_VARIABLE
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops import create_ops
from forerun.paging.layout import CacheSizes, StateSlots
from forerun.runtime.batch import Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner
from forerun.runtime.spec import read_spec

DECLINED = patch.object(mmap, "MADV_HUGEPAGE", mmap.MADV_NOHUGEPAGE)
WAYS = {
    "just packed": [patch.dict(os.environ, {LIMIT_VARIABLE: "0"})],
    "mapped": [],
    "copied": [
        patch.object(huge_pages, "_is_huge", return_value=False),
        patch.object(huge_pages, "_MADV_COLLAPSE", -1),
    ],
    "small pages": [DECLINED, patch.object(huge_pages, "system_has_huge_pages", return_value=False)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="without sliding or recurrent layers")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    checkpoint, ops = Checkpoint.open(arguments.model), create_ops("cpu")
    dtype = read_spec(checkpoint).dtype
    load_model(checkpoint, ops, dtype, arguments.quantization)
    runners = {}
    for way, patches in WAYS.items():
        with ExitStack() as stack:
            for each in patches:
                stack.enter_context(each)
            began = time.perf_counter()
            model = load_model(checkpoint, ops, dtype, arguments.quantization)
            print(f"{way:12} loads in {time.perf_counter() - began:.2f} s")
        runners[way] = Runner(model, KVCache(ops, model.spec, CacheSizes(1), dtype))
    for rows in (1, 6):
        seconds: dict[str, list[float]] = {way: [] for way in WAYS}
        for way in list(WAYS) * arguments.rounds:
            began = time.perf_counter()
            runners[way].run([Segment([0], 0, range(rows), state=StateSlots(0))], range(rows))
            seconds[way].append(time.perf_counter() - began)
        for way, own in seconds.items():
            ratio = median(ours / fresh for ours, fresh in zip(own, seconds["just packed"], strict=True))
            print(f"{way:12} {rows} rows: {1e3 * median(own):6.1f} ms, {ratio:.3f} of a fresh pack's")


if __name__ == "__main__":
    main()
