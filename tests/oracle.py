"""Runs a checkpoint through our model code and through transformers'."""

import torch
from transformers import AutoModelForCausalLM

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.families import load_model
from forerun.ops.reference import ReferenceOps
from forerun.runtime.batch import Segment, build_batch
from forerun.step import PAGE_SLOTS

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


def new_pages(model, count=16):
    spec = model.spec
    return model.ops.new_pages(spec.layers, count, spec.kv_heads, spec.head_dim, torch.float32)


def run_pass(model, pages, *segments):
    batch = build_batch(segments, model.ops.device)
    x = model.embed(batch)
    model.run(x, pages, batch)
    return model.logits(x).cpu()


def our_logits(model, tokens=TEXT):
    count = len(tokens) // PAGE_SLOTS + 1
    return run_pass(model, new_pages(model, count), Segment(range(count), 0, tokens))


def assert_close(ours, expected, tolerance=2e-4):
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
