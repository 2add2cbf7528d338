"""Unpacks a module's tensors into codes and scales, which keeps their values exactly."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from forerun.checkpoints.mxfp4 import MXFP4, mxfp4_scales
from forerun.checkpoints.quantized.module import FLOATS, Module
from forerun.checkpoints.quantized.scheme import Packing
from forerun.errors import ModelError
from forerun.ops.blocks import BlockFormat, QuantizedMatrix

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in its word each of eight outputs lies."""
_SCALE_TYPES: dict[torch.dtype, Literal["float16", "bfloat16", "float32"]] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
}


def block_format(packing: Packing, inputs: int) -> BlockFormat:
    """As far as the config tells it. Only the tensors give the type of the scales."""
    if packing.kind == "mxfp4":
        return MXFP4
    block = min(packing.group or inputs, inputs)
    if packing.kind == "fp8":
        return BlockFormat(8, block, fp8=True, scale_type="float32")
    if packing.symmetric:
        return BlockFormat(packing.bits, block, zero=2 ** (packing.bits - 1))
    return BlockFormat(packing.bits, block, offset="zero_point")


def unpack(module: Module, packing: Packing, outputs: int, inputs: int) -> QuantizedMatrix:
    form = block_format(packing, inputs)
    groups = _covering(inputs, form.block)
    if packing.kind == "mxfp4":
        codes = _split(module.read("codes", (outputs, groups, 16), "U8").flatten(1), 4)[:, :inputs]
        return QuantizedMatrix(form, codes, mxfp4_scales(module.read("scales", (outputs, groups), "U8")))
    read = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq}.get(packing.kind, _by_outputs)
    codes, scales, zeros = read(module, packing, outputs, inputs, groups)
    if zeros is not None and packing.symmetric:  # GPTQ stores them even then
        if (zeros == form.zero).all():
            zeros = None
        else:
            form = replace(form, zero=0, offset="zero_point")
    order = _order(module, inputs, form.block)
    form = replace(form, scale_type=_SCALE_TYPES[scales.dtype])
    return QuantizedMatrix(form, codes if order is None else codes[:, order], scales, zero_points=zeros, order=order)


_Unpacked = tuple[Tensor, Tensor, Tensor | None]
"""Codes, scales and zero points, each with a row for each output."""


def _awq(module: Module, packing: Packing, outputs: int, inputs: int, groups: int) -> _Unpacked:
    def by_output(role: str, rows: int) -> Tensor:
        nibbles = _split(module.read(role, (rows, _covering(outputs, 8)), "I32"), 4)
        return nibbles.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T[:outputs]

    return by_output("codes", inputs), module.read("scales", (groups, outputs), *FLOATS).T, by_output("zeros", groups)


def _gptq(module: Module, packing: Packing, outputs: int, inputs: int, groups: int) -> _Unpacked:
    per_word = 32 // packing.bits
    codes = module.read("codes", (_covering(inputs, per_word), outputs), "I32").T
    zeros = module.read("zeros", (groups, _covering(outputs, per_word)), "I32")
    if packing.kind == "gptq":
        # The first format stores each zero point less one. That is taken off whole words, so a 0 borrows from the next.
        zeros = zeros + (0x11111111 if packing.bits == 4 else 0x01010101)
    scales = module.read("scales", (groups, outputs), *FLOATS).T
    return _split(codes, packing.bits)[:, :inputs], scales, _split(zeros, packing.bits).T[:outputs]


def _by_outputs(module: Module, packing: Packing, outputs: int, inputs: int, groups: int) -> _Unpacked:
    """compressed-tensors and FP8, whose tensors have the outputs first."""
    rows, per_word = packing.rows or outputs, 32 // packing.bits
    tiles, owners = (_covering(outputs, rows), groups), torch.arange(outputs) // rows
    scales, zeros = module.read("scales", tiles, *FLOATS)[owners], None
    if packing.kind == "fp8":
        return module.read("codes", (outputs, inputs), "F8_E4M3"), scales, None
    if packing.kind == "int8":  # flipping the top bit adds 128 to a signed byte
        zeros = None if packing.symmetric else module.read("zeros", tiles, "I8")[owners] ^ 128
        return module.read("codes", (outputs, inputs), "I8") ^ 128, scales, zeros
    if not packing.symmetric:
        words = module.read("zeros", (_covering(outputs, per_word), groups), "I32")
        zeros = _split(words.T, packing.bits).T[:outputs]
    codes = module.read("codes", (outputs, _covering(inputs, per_word)), "I32")
    return _split(codes, packing.bits)[:, :inputs], scales, zeros


def _order(module: Module, inputs: int, group: int) -> Tensor | None:
    """The inputs, group by group, if they do not lie so already."""
    if "groups" not in module.tensors:
        return None
    owners, in_order = module.read("groups", (inputs,), "I32", "I64").long(), torch.arange(inputs) // group
    if torch.equal(owners, in_order) or (owners == -1).all():
        return None
    order = owners.argsort(stable=True)
    if not torch.equal(owners[order], in_order):
        stored = module.tensors["groups"]
        raise ModelError(
            f"{stored.name} in {stored.path} does not put {group} inputs in each group, as the config says. "
            "Check that config.json belongs to these weights."
        )
    return order


def _split(words: Tensor, bits: int) -> Tensor:
    """Each row's values, one to a byte. A word holds its first value in its lowest bits."""
    packed = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)


def _covering(length: int, run: int) -> int:
    return -(-length // run)
