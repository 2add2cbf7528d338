"""Writes a safetensors file while other threads go on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forerun.files.atomic import write_atomically

_DTYPES = {torch.int64: "I64", torch.float32: "F32", torch.int32: "I32", torch.float16: "F16", torch.uint8: "U8"}
"""In the order of the file: the widest first, so that every tensor is aligned."""


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Atomically, and straight from the tensors' memory.

    The library's `save` copies the whole file while it holds the GIL, and its `save_file` leaves a file of a random
    name behind if it is killed.
    """
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    contents, end = [], 0
    for name in sorted(tensors, key=lambda name: (list(_DTYPES).index(tensors[name].dtype), name)):
        tensor = tensors[name].detach()
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        contents.append(tensor.cpu().contiguous().view(-1).numpy().data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write_atomically(path, [len(text).to_bytes(8, "little"), text, *contents])
