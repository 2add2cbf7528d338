"""Runs a checkpoint through our model code and through transformers'."""

import torch
from transformers import AutoModelForCausalLM

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.ops.reference import ReferenceOps
from forerun.paging.layout import PAGE_SLOTS, CacheSizes, StateSlots
from forerun.runtime.batch import Segment
from forerun.runtime.cache import KVCache
from forerun.runtime.loader import load_model
from forerun.runtime.runner import Runner

TEXT = torch.randint(3, 320, (70,), generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, ops=None, dtype="float32", **options):
    return load_model(Checkpoint.open(folder), ops or ReferenceOps(), dtype, **options)


def load_oracle(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def oracle_logits(oracle, tokens=TEXT):
    with torch.no_grad():
        return oracle(torch.tensor([tokens])).logits[0]


def new_runner(model, pages=16, states=2, dtype="float32"):
    """Its cache has the same numbers of pages for the sliding layers, and as many slots to save states in."""
    spec = model.spec
    sizes = CacheSizes(pages, spec.window, pages if spec.window else 0, states, states)
    return Runner(model, KVCache(model.ops, spec, sizes, dtype))


def run_pass(runner, *segments):
    """The logits of every row. A segment without a slot for its state gets the one of its place in the pass."""
    segments = [s if s.state else s._replace(state=StateSlots(place)) for place, s in enumerate(segments)]
    return runner.run(segments, range(sum(segment.rows for segment in segments))).logits.cpu()


def our_logits(model, tokens=TEXT):
    count, is_long = len(tokens) // PAGE_SLOTS + 1, len(tokens) > (model.spec.short_context or len(tokens))
    return run_pass(new_runner(model, count), Segment(range(count), 0, tokens, is_long=is_long))


def assert_close(ours, expected, tolerance=2e-4):
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
