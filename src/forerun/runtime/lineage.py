"""Tells which model a quantized or converted one was made from."""

import hashlib

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors
from forerun.ops.blocks import widened
from forerun.ops.operations import MatMul
from forerun.runtime.spec import read_spec


def lineage(checkpoint: Checkpoint) -> str:
    """A hash of the last norm's weights, which no quantizer changes. A fine-tune that leaves them alone shares it."""
    (norm,) = (each.norm for each in read_spec(checkpoint).head.operations if isinstance(each, MatMul))
    assert norm and norm.weight
    (stored,) = widened(open_tensors(checkpoint, torch.float32).read([norm.weight.part]), torch.float32)
    return hashlib.sha256((stored.float() + norm.weight.offset).half().numpy().tobytes()).hexdigest()[:32]
