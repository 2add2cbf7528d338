"""Compiles what the back end would launch on a GPU, and prints what each kernel needs as JSON. It needs no GPU.

Run as `python -m tests.ops.cuda.compile_kernels 80 90`, without TRITON_INTERPRET. The back end's own code makes the
launches, on tensors that have no memory, so Triton specializes each kernel just as it would on the card.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.config.model_fields import Fields
from forerun.families.llama import Llama
from forerun.ops.cuda import CudaOps
from forerun.ops.cuda.choose import best_choices
from forerun.ops.cuda.matrix import TILE_OUTPUTS, Matrix, tile_inputs
from forerun.ops.operations import SumSquares
from forerun.ops.parameters import Parameters, Vector
from forerun.ops.recording import Rotary, Span
from forerun.ops.replay import Replay
from forerun.ops.state import KeyValues, State
from forerun.ops.types import QUANTIZATION_GROUP, Draw
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.spec import ModelSpec, Storages
from forerun.step import StateSlots
from tests.ops.programs import record

LLAMAS = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 64)}
FORMATS = ("bfloat16", "int8", "int4")
ops = CudaOps("meta")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(matrix, storage):
    """As `pack` and `stack` lay it out, which would take long even on tensors without memory."""
    width, experts = tile_inputs(storage), [matrix.experts] if matrix.experts else []
    tiles = (*experts, triton.cdiv(matrix.rows, TILE_OUTPUTS), triton.cdiv(matrix.inputs, width), TILE_OUTPUTS)
    scales = empty(*tiles, width // QUANTIZATION_GROUP, dtype=torch.float16) if "int" in storage else None
    values = (
        empty(*tiles, width // 2, dtype=torch.uint8)
        if storage == "int4"
        else empty(*tiles, width, dtype=getattr(torch, storage))
    )
    bias = empty(*experts, tiles[-3] * TILE_OUTPUTS) if matrix.biases else None
    return Matrix(matrix.inputs, matrix.outputs, matrix.activation, storage, 0, values, scales, bias)


def run(program, storage, rows, context):
    """A pass and its commit."""
    storages, parameters, state = Storages.of("bfloat16", storage), Parameters({}, {}), State({}, {})
    for each in program.parameters:
        if isinstance(each, Vector):
            parameters.vectors[each] = empty(*each.part.shape)
        else:
            parameters.matrices[each] = packed(each, storages.of_matrix(each))
    slots = StateSlots(rows % 7, save=7 + rows, save_at=context + 1)
    for kind, layers in program.state.items():
        if isinstance(kind, KeyValues):
            state.pages[kind] = ops.new_pages(kind, layers, 200_000, torch.bfloat16)
            ops.move(state.pages[kind], range(1, rows + 1), range(rows))
        else:
            state.recurrent[kind] = ops.new_states(kind, layers, 7, 300)
            ops.advance(kind, state.recurrent[kind], slots, context, range(rows))
    batch = build_batch([Segment(range((context + rows) // 16 + 1), context, [0] * rows, state=slots)], ops.device)
    inputs = [empty(rows, value.width) for value in program.inputs]
    return Replay(ops, program, parameters).run(inputs, batch, state).output


def run_llama(shape, storage, rows, context):
    names = ("hidden_size", "intermediate_size", "num_attention_heads")
    config = {"vocab_size": 128_256, "num_hidden_layers": 1, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
    spec = ModelSpec(Llama("llama", Fields(config | dict(zip(names, LLAMAS[shape], strict=True)), shape), None))
    run(spec.body, storage, rows, context)
    best_choices(run(spec.head, storage, rows, context), [Draw(1.0)] * rows, min(rows, 12))


def experts(weights, x):
    """At the shape of gpt-oss-120b."""
    routing = weights.route(x, "router", 128, 4, bias=True, scales="scales")
    return x + weights.experts(x, routing, 2880, "clamped_swiglu", bias=True)


def delta_net(weights, qkv, beta, step):
    """At the shape of Qwen3.5, with 16 key heads and 32 value heads."""
    q, k, v = weights.convolve(qkv, "convolution", 4).split(2048, 2048, 4096)
    return weights.recur(q, k, v, beta, step, 128, ("rate", "step_bias"))


def wide_heads(head_dim, heads, kv_heads):
    """As in Gemma 4, with the queries prepared apart as where a cache is shared."""

    def forward(weights, qkv):
        q, k, v = qkv.split(heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)
        rotary = Rotary((1.0,) * (head_dim // 8))
        k = weights.norm(k, "k", 1e-6, head_dim).rotate(rotary, head_dim)
        stored = weights.store(k, weights.norm(v, None, 1e-6, head_dim), head_dim, 1024)
        return weights.attend(weights.norm(q, "q", 1e-6, head_dim).rotate(rotary, head_dim), stored, 1.0, "sinks")

    return record(forward, (heads + 2 * kv_heads) * head_dim)


def small_operations(weights, x):
    return x.apply("tanh") * weights.recording.add(Span.of(1), SumSquares, x.columns, 1.0)


OTHERS = [record(delta_net, 8192, 32, 32), wide_heads(512, 32, 4), record(small_operations, 4096)]
EXPERTS = record(experts, 2880)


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


def compile_for(capability, llamas, others):
    """The kernels of one-row passes, and how many more all other passes need. Both lists pair a model with a format."""
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    kernels, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    def run_all(rows, context):
        for shape, storage in llamas:
            run_llama(shape, storage, rows, context)
        for program, storage in others:
            run(program, storage, rows, context)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        run_all(rows=1, context=300)
        first = len(kernels)
        for rows, context in [(2, 0), (16, 1008), (33, 100_000), (256, 15)]:
            run_all(rows, context)
    return {"kernels": [describe(kernel) for kernel in kernels.values()], "recompiled": len(kernels) - first}


def cases(capability):
    """By default the two architectures share the shapes between them, since a kernel takes a second to compile."""
    others = [(program, "bfloat16") for program in (*OTHERS, EXPERTS)]
    if os.environ.get("FORERUN_TEST_ALL"):
        more = [(wide_heads(256, 16, 2), "bfloat16"), (EXPERTS, "int8"), (EXPERTS, "int4")]
        return [(shape, storage) for shape in LLAMAS for storage in FORMATS], others + more
    if capability == 80:
        return [("8B", storage) for storage in FORMATS], others
    return [("70B", storage) for storage in FORMATS], []


if __name__ == "__main__":
    print(json.dumps({name: compile_for(int(name), *cases(int(name))) for name in sys.argv[1:]}))
