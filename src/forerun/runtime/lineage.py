"""Tells which model a quantized or converted one was made from."""

import hashlib

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import open_tensors
from forerun.ops.blocks import widened
from forerun.ops.parameters import Vector
from forerun.runtime.spec import read_spec


def lineage(checkpoint: Checkpoint) -> str:
    """A hash of the last norm's weights, which no quantizer changes. A fine-tune that leaves them alone shares it."""
    weight = next(each for each in read_spec(checkpoint).head.parameters if isinstance(each, Vector))
    (stored,) = widened(open_tensors(checkpoint, torch.float32).read([weight.part]), torch.float32)
    return hashlib.sha256((stored.float() + weight.offset).half().numpy().tobytes()).hexdigest()[:32]
