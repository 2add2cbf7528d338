"""Undoes what llama.cpp's converter does to a tensor's values, or to the order of its rows and columns."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from forerun.families.gguf import Gguf
from forerun.ops.blocks import MatrixPart, QuantizedMatrix
from forerun.ops.types import QUANTIZATION_GROUP


def restore(name: str, tensor: MatrixPart, declared: Gguf, config: Mapping[str, Any]) -> MatrixPart:
    """`name` is Hugging Face's. Only a matrix may be quantized, and it stays so."""
    if isinstance(tensor, Tensor) and name.endswith(".A_log"):
        tensor = tensor.float().neg().log()
    if isinstance(tensor, Tensor) and any(re.search(pattern, name) for pattern in declared.plus_one):
        tensor = tensor.float() - 1
    if declared.paired_heads and name.rpartition(".")[0].endswith((".q_proj", ".k_proj")):
        # llama.cpp turns neighbouring elements of a head together, where transformers pairs its two halves.
        return tensor[torch.arange(len(tensor)).view(-1, config["head_dim"] // 2, 2).transpose(1, 2).flatten()]
    if declared.tiled_value_heads and ".linear_attn." in name:
        return _untile_value_heads(name.partition(".linear_attn.")[2].removesuffix(".weight"), tensor, config)
    return tensor


def _untile_value_heads(module: str, tensor: MatrixPart, config: Mapping[str, Any]) -> MatrixPart:
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    head_dim = config["linear_value_head_dim"]
    if keys == values or module == "norm":
        return tensor
    width = 1 if module in ("A_log", "dt_bias", "in_proj_a", "in_proj_b") else head_dim
    order = torch.arange(values * width).view(-1, keys, width).transpose(0, 1).flatten()
    if module == "out_proj":
        return _reorder_columns(tensor, order, head_dim)
    before = len(tensor) - len(order)  # the queries and keys
    return tensor[torch.cat([torch.arange(before), before + order])]


def _reorder_columns(matrix: MatrixPart, order: Tensor, run: int) -> MatrixPart:
    """Columns move in runs. Blocks that are longer become several that repeat a scale."""
    if isinstance(matrix, Tensor):
        return matrix[:, order]
    if run % QUANTIZATION_GROUP:
        return replace(matrix, order=order.argsort())
    form = replace(matrix.format, block=math.gcd(matrix.format.block, run))
    moved = {}
    for field in fields(QuantizedMatrix):
        if isinstance(tensor := getattr(matrix, field.name), Tensor):
            covered = len(order) // tensor.shape[1]
            moved[field.name] = tensor[:, order[:: min(covered, form.block)] // covered]
    return QuantizedMatrix(form, **moved)
