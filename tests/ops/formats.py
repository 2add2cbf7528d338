"""Random matrices in the formats that checkpoints use."""

from dataclasses import replace

import torch

from forerun.checkpoints.dummy import random_blocks
from forerun.ops.blocks import BlockFormat

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FORMATS = {
    "Q8_0": BlockFormat(8, 32, zero=128),
    "Q4_0": BlockFormat(4, 32, zero=8),
    "Q4_1": BlockFormat(4, 32, offset="minimum"),
    "Q5_0": BlockFormat(5, 32, zero=16),
    "Q5_1": BlockFormat(5, 32, offset="minimum"),
    "Q2_K": BlockFormat(2, 256, group=16, offset="minimum"),
    "Q3_K": BlockFormat(3, 256, group=16, zero=4),
    "Q4_K": BlockFormat(4, 256, group=32, offset="minimum"),
    "Q5_K": BlockFormat(5, 256, group=32, offset="minimum"),
    "Q6_K": BlockFormat(6, 256, group=16, zero=32),
    "IQ2": BlockFormat(3, 256, group=16, table=(8, 25, 43, 0, -8, -25, -43, 0), scale_type="float32"),
    "IQ4_NL": BlockFormat(4, 32, table=NON_LINEAR),
    "IQ4_XS": BlockFormat(4, 256, group=32, table=NON_LINEAR),
    "MXFP4": BlockFormat(4, 32, table=E2M1, scale_type="bfloat16"),
    "AWQ": BlockFormat(4, 128, offset="zero_point"),
    "W4A16": BlockFormat(4, 64, zero=8, scale_type="bfloat16"),
    "GPTQ8": BlockFormat(8, 128, offset="zero_point"),
    "W8A8": BlockFormat(8, 100_000, zero=128, scale_type="float32"),
    "FP8": BlockFormat(8, 128, fp8=True, scale_type="float32"),
}


def random_matrix(form, outputs, inputs, scattered=False):
    return replace(random_blocks(form, outputs, inputs), order=torch.randperm(inputs) if scattered else None)
