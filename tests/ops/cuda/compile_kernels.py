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
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.config.model_fields import Fields
from forerun.families.llama import Llama
from forerun.ops.blocks import ROUNDED, QuantizedMatrix
from forerun.ops.cuda.backend import CudaOps
from forerun.ops.cuda.matrix import Matrix, operand_type
from forerun.ops.cuda.pieces import lay_out
from forerun.ops.cuda.sample import best_choices
from forerun.ops.parameters import Parameters, Vector
from forerun.ops.recording import Rotary
from forerun.ops.replay import Replay
from forerun.ops.state import KeyValues, State
from forerun.ops.types import BAND, RowSamplingParams, step_inputs
from forerun.paging.layout import StateSlots
from forerun.runtime.batch import Segment, build_batch
from forerun.runtime.spec import ModelSpec, Storages
from tests.ops.formats import FORMATS
from tests.ops.programs import record

LLAMAS = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 64)}
FEW_ROWS = (1,)
EVERY_TILE = (1, 64, 128, 2048, 8192)  # rows
ops = CudaOps("meta")


class Stored(NamedTuple):
    """How a model's weights are kept."""

    quantization: str | None = None
    formats: tuple[str, ...] = ()
    """Of a checkpoint. As in GGUF's mixtures, the first is the gate's, and attention's inputs have all."""
    scattered: bool = False
    dtype: str = "bfloat16"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def quantized(form, rows, inputs, scattered=False):
    def field(wanted, run, dtype):
        return empty(rows, triton.cdiv(inputs, run), dtype=dtype) if wanted else None

    floats, minimums = getattr(torch, form.scale_type), form.offset == "minimum"
    return QuantizedMatrix(
        *(form, field(True, 1, torch.uint8), field(True, form.block, floats), field(minimums, form.block, floats)),
        field(form.offset == "zero_point", form.block, torch.uint8),
        *(field(form.group, form.group, torch.int8), field(form.group and minimums, form.group, torch.int8)),
        empty(inputs, dtype=torch.int64) if scattered else None,
    )


def packed(matrix, weights):
    """As `pack` and `stack` lay it out, which would take long even on tensors without memory."""
    storage = Storages.of(weights.dtype, weights.quantization).of_matrix(matrix)
    forms = [FORMATS[name] for name in weights.formats if matrix.role != "router"] or [ROUNDED.get(storage)]
    forms = forms if len(matrix.parts) == 3 else forms[-1:] if matrix.activation == "none" else forms[:1]
    rows, experts = matrix.rows // len(forms), [matrix.experts] if matrix.experts else []

    def stacked(tensor):
        return None if tensor is None else empty(*experts, *tensor.shape, dtype=tensor.dtype)

    def piece(form):
        floats = empty(rows, matrix.inputs, dtype=operand_type(storage))
        one = lay_out(quantized(form, *floats.shape, weights.scattered) if form else floats, step_inputs(storage))
        return replace(one, fields=one.fields._make(map(stacked, one.fields)), order=stacked(one.order))

    bias = empty(*experts, matrix.rows + -matrix.rows % BAND) if matrix.biases else None
    pieces = tuple(map(piece, forms))
    return Matrix(matrix.inputs, matrix.outputs, matrix.activation, storage, 0, pieces, bias, matrix.experts)


def run(program, weights, rows, context):
    """A pass and its commit."""
    parameters, state = Parameters({}, {}), State({}, {})
    for each in program.parameters:
        if isinstance(each, Vector):
            parameters.vectors[each] = empty(*each.part.shape)
        else:
            parameters.matrices[each] = packed(each, weights)
    slots = StateSlots(rows % 7, save=7 + rows, save_at=context + 1)
    for kind, layers in program.state.items():
        if isinstance(kind, KeyValues):
            state.pages[kind] = ops.new_pages(kind, layers, 200_000, getattr(torch, weights.dtype))
            ops.move(state.pages[kind], range(1, rows + 1), range(rows))
        else:
            state.recurrent[kind] = ops.new_states(kind, layers, 7, 300)
            ops.advance(kind, state.recurrent[kind], slots, context, range(rows))
    batch = build_batch([Segment(range((context + rows) // 16 + 1), context, [0] * rows, state=slots)], ops.device)
    inputs = [empty(rows, value.width) for value in program.inputs]
    return Replay(ops, program, parameters).run(inputs, batch, state).output


def run_llama(shape, weights, rows, context):
    names = ("hidden_size", "intermediate_size", "num_attention_heads")
    config = {"vocab_size": 128_256, "num_hidden_layers": 1, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
    spec = ModelSpec(Llama("llama", Fields(config | dict(zip(names, LLAMAS[shape], strict=True)), shape)))
    run(spec.body, weights, rows, context)
    best_choices(run(spec.head, weights, rows, context), [RowSamplingParams(1.0, top_p=0.9)] * rows, min(rows, 12))


def experts(weights, x):
    """At the shape of gpt-oss-120b."""
    routing = weights.route(x, "router", 128, 4, bias=True, scales="scales")
    return x + weights.experts(x, routing, 2880, "clamped_swiglu", bias=True)


def delta_net(weights, qkv, beta, step):
    """At the shape of Qwen3.5, with 16 key heads and 32 value heads."""
    q, k, v = weights.convolve(qkv, "convolution", 4).split(2048, 2048, 4096)
    return weights.recur(q, k, v, beta, step, 128, ("rate", "step_bias"))


def mamba(weights, x, step):
    """At the shape of Nemotron 3 Nano, with its router."""
    q, k, v = x.split(1024, 1024, 4096)
    y = weights.selective_scan(q, k, v, step, 128, ("rate", "step_bias", "skip"))
    return weights.experts(y, weights.route_by_sigmoid(y, "router", 128, 6, True, "bias", 1e-20), 1856, "relu2")


def wide_heads(head_dim, heads, kv_heads):
    """As in Gemma 4, with the queries prepared apart as where a cache is shared."""

    def forward(weights, qkv):
        q, k, v = qkv.split(heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)
        rotary = Rotary((1.0,) * (head_dim // 8))
        k = weights.norm(k, "k", 1e-6, head_dim).rotate(rotary, head_dim)
        stored = weights.store(k, weights.norm(v, None, 1e-6, head_dim), head_dim, 1024)
        return weights.attend(weights.norm(q, "q", 1e-6, head_dim).rotate(rotary, head_dim), stored, 1.0, "sinks")

    return record(forward, (heads + 2 * kv_heads) * head_dim)


def indexer(weights, q, kv, index):
    """At the shape of Qwen3.8-Flash-Next."""
    queries, keys = index.split(512, 128)
    selection = weights.select(queries, weights.store(keys, keys, 128), 512, 4)
    return weights.attend(q, weights.store(*kv.split(512, 512), 256), 1.0, selection=selection)


def small_operations(weights, x):
    return x.apply("tanh") * x.dot(x).apply("signed_sqrt")


def feed_forward(weights, x):
    """At the shape of Llama 3 8B. Its first product can take the largest tile, and its second is split."""
    return x + weights.mlp(x, 14336, "swiglu")


MODELS = {
    **{shape: partial(run_llama, shape) for shape in LLAMAS},
    "experts": partial(run, record(experts, 2880)),
    "feed-forward": partial(run, record(feed_forward, 4096)),
    "delta net": partial(run, record(delta_net, 8192, 32, 32)),
    "mamba": partial(run, record(mamba, 6144, 64)),
    "heads of 256": partial(run, wide_heads(256, 16, 2)),
    "heads of 512": partial(run, wide_heads(512, 32, 4)),
    "indexer": partial(run, record(indexer, 6144, 1024, 640)),
    "small operations": partial(run, record(small_operations, 4096)),
}


def describe(kernel, case):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "case": case,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in ptx,
        "pipelined": "cp.async" in ptx,
        "rough_maths": bool(re.search(r"\b(sin|cos|lg2)\.approx", ptx)),
    }


def compile_for(capability, cases):
    """The kernels that the cases need for their own numbers of rows, and how many more other passes need."""
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    kernels, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in kernels:
            kernels[kernel.hash] = describe(kernel, f"{name} {weights}") | {"rows": options.get("ROWS")}

    recompiled = 0
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for name, weights, counts in cases:
            for rows in counts:
                MODELS[name](weights, rows, 300)
            known, most = len(kernels), max(counts)
            others = [(2, 0), (16, 1008), (33, 100_000)] if 1 in counts else []
            for rows, context in others + ([(most - 3, 15)] if most > 1 else []):
                MODELS[name](weights, rows, context)
            recompiled += len(kernels) - known
    return {"kernels": list(kernels.values()), "recompiled": recompiled}


def all_cases():
    llamas = [Stored(), Stored("int8"), Stored("int4"), Stored(formats=("Q4_K", "Q6_K"))]
    experts = [Stored(), Stored("int4"), Stored(formats=("MXFP4",))]
    alone = [Stored(formats=(name,)) for name in FORMATS] + [Stored(formats=("AWQ",), scattered=True, dtype="float16")]
    return [
        *((shape, weights, EVERY_TILE) for shape in LLAMAS for weights in llamas),
        *(("experts", weights, EVERY_TILE) for weights in experts),
        *(("feed-forward", weights, EVERY_TILE) for weights in alone),
        *((name, Stored(), FEW_ROWS) for name in ("indexer", "mamba")),
        *((name, Stored(), FEW_ROWS) for name in ("delta net", "heads of 256", "heads of 512", "small operations")),
    ]


SAMPLE = {
    80: [(name, Stored(), FEW_ROWS) for name in ("8B", "delta net", "heads of 512", "small operations")],
    90: [("70B", Stored("int4"), FEW_ROWS), ("feed-forward", Stored(), (2048,)), ("indexer", Stored(), FEW_ROWS)],
    100: [("experts", Stored(formats=("MXFP4",), scattered=True), FEW_ROWS)],
}
"""A kernel takes a second or more to compile, so by default the architectures share a few of the cases."""

if __name__ == "__main__":
    cases = dict.fromkeys(SAMPLE, all_cases()) if os.environ.get("FORERUN_TEST_ALL") else SAMPLE
    print(json.dumps({name: compile_for(int(name), cases[int(name)]) for name in sys.argv[1:]}))
