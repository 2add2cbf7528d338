"""Compiles what the back end would launch on a GPU, and prints what each kernel needs as JSON. It needs no GPU.

Run as `python compile_kernels.py 80 90`, without TRITON_INTERPRET. The back end's own code makes the launches, on
tensors that have no memory, so Triton specializes each kernel just as it would on the card.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.ops.cuda import CudaOps
from forerun.ops.cuda.choose import best_choices
from forerun.ops.cuda.matrix import TILE_OUTPUTS, Matrix, tile_inputs
from forerun.ops.types import QUANTIZATION_GROUP, Attention, Block, Draw, Norm, Rotary
from forerun.runtime.batch import Segment, build_batch

SHAPES = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 64)}
VOCABULARY, KV_HEADS, HEAD_DIM = 128_256, 8, 128
ops = CudaOps("meta")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def matrix(outputs, inputs, storage, activation="none"):
    """As `pack` lays it out, which would take long even on tensors without memory."""
    width, rows = tile_inputs(storage), 2 * outputs if activation == "swiglu" else outputs
    tiles = (rows // TILE_OUTPUTS, inputs // width, TILE_OUTPUTS)
    scales = empty(*tiles, width // QUANTIZATION_GROUP, dtype=torch.float16) if "int" in storage else None
    values = (
        empty(*tiles, width // 2, dtype=torch.uint8)
        if storage == "int4"
        else empty(*tiles, width, dtype=getattr(torch, storage))
    )
    return Matrix(inputs, outputs, activation, storage, 0, values, scales, None)


def run_pass(shape, storage, dtype, rows, context):
    hidden, inner, heads = SHAPES[shape]
    norm = Norm(empty(hidden), 1e-5)
    attention = Attention(heads, KV_HEADS, HEAD_DIM, HEAD_DIM**-0.5, Rotary(empty(HEAD_DIM // 2)))
    qkv, out = matrix((heads + 2 * KV_HEADS) * HEAD_DIM, hidden, storage), matrix(hidden, heads * HEAD_DIM, storage)
    block = Block(
        norm, qkv, attention, out, norm, matrix(inner, hidden, storage, "swiglu"), matrix(hidden, inner, storage)
    )
    batch = build_batch([Segment(range((context + rows) // 16 + 1), context, [0] * rows)], ops.device)
    pages, x = ops.new_pages(1, 200_000, KV_HEADS, HEAD_DIM, dtype), empty(rows, hidden)
    ops.stack([block])(x, pages, batch, range(1))
    logits = ops.linear(x, matrix(VOCABULARY, hidden, "int8" if storage == "int4" else storage), norm)
    best_choices(logits, [Draw(1.0)] * rows, min(rows, 12))
    ops.move(pages, range(1, rows + 1), range(rows))


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in ptx,
        "pipelined": "cp.async" in ptx,
        "rough_maths": bool(re.search(r"\b(sin|cos|lg2)\.approx", ptx)),
    }


def compile_for(capability, formats):
    """The kernels of a one-row pass, and how many more all other passes need."""
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    kernels, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for shape in SHAPES:
            for storage, dtype in formats:
                run_pass(shape, storage, dtype, rows=1, context=300)
        first = len(kernels)
        for rows, context in [(2, 0), (16, 1008), (33, 100_000), (256, 15)]:
            run_pass("8B", *formats[0], rows, context)
    return {"kernels": [describe(kernel) for kernel in kernels.values()], "recompiled": len(kernels) - first}


if __name__ == "__main__":
    formats = [(storage, torch.bfloat16) for storage in ("bfloat16", "int8", "int4")]
    print(json.dumps({name: compile_for(int(name), formats) for name in sys.argv[1:]}))
