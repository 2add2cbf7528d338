"""Random matrices in the formats that checkpoints use."""

import torch

from forerun.ops.blocks import BlockFormat, QuantizedMatrix

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FORMATS = {
    "Q8_0": BlockFormat(8, 32, zero=128),
    "Q4_0": BlockFormat(4, 32, zero=8),
    "Q4_1": BlockFormat(4, 32, offset="minimum"),
    "Q5_0": BlockFormat(5, 32, zero=16),
    "Q5_1": BlockFormat(5, 32, offset="minimum"),
    "Q4_K": BlockFormat(4, 256, group=32, offset="minimum"),
    "Q5_K": BlockFormat(5, 256, group=32, offset="minimum"),
    "Q6_K": BlockFormat(6, 256, group=16, zero=32),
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
    """Codes and integer scales span their whole range. The weights have a spread of about 1 / sqrt(inputs)."""

    def integers(low, high, run, dtype):
        return torch.randint(low, high, (outputs, -(-inputs // run))).to(dtype)

    def floats(size):
        return (torch.randn(outputs, -(-inputs // form.block)) * size).to(getattr(torch, form.scale_type))

    codes = integers(0, 2**form.bits, 1, torch.uint8)
    if form.fp8:
        codes[codes % 128 == 127] = 0  # NaN
    minimums = form.offset == "minimum"
    low, high = (0, 64) if minimums else (-128, 128) if form.group == 16 else (-32, 32)
    level = 100 if form.fp8 else max(form.table) / 2 if form.table else 2**form.bits / 3
    unit = inputs**-0.5 / (high / 2 if form.group else 1)
    return QuantizedMatrix(
        form,
        codes,
        floats(unit / level),
        floats(unit) if minimums else None,
        integers(0, 2**form.bits, form.block, torch.uint8) if form.offset == "zero_point" else None,
        integers(low, high, form.group, torch.int8) if form.group else None,
        integers(low, high, form.group, torch.int8) if form.group and minimums else None,
        torch.randperm(inputs) if scattered else None,
    )
