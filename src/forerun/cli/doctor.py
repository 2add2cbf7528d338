"""`forerun doctor`: what this machine has, and whether the kernels are right on it."""

import platform
from importlib import metadata
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.bench.machine import Machine
from forerun.cli.terminal import printable
from forerun.compat.vllm import engine_config
from forerun.config import EngineConfig
from forerun.config.speculation import HAS_COMPILED_TREES
from forerun.errors import ModelError

if TYPE_CHECKING:
    from forerun.ops import Ops

_PACKAGES = ("forerun", "torch", "triton", "transformers")
_BANDWIDTH_TARGET = 0.75
_TREE_TARGET = 1.15
_PROMPT_TARGET = 0.7


def doctor(
    device: Annotated[str, typer.Option(help="The device to check: auto, cpu or cuda.")] = "auto",
    backend: Annotated[str, typer.Option(help="The back end to check: auto, cpu, cuda or reference.")] = "auto",
    dtype: Annotated[str, typer.Option(help="The format to check: float16, bfloat16 or float32.")] = "auto",
    quantization: Annotated[str | None, typer.Option(help="Check weights in int8 or int4.")] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="SHAPE", help="Also time this shape with random weights: llama-3-8b, llama-3-70b or a model."
        ),
    ] = None,
) -> None:
    """Show the hardware and the back end, and check the GPU's kernels. Paste the output into a bug report."""
    settings = {"device": device, "backend": backend, "dtype": dtype, "quantization": quantization}
    config = engine_config(model="none" if time is None else time, **settings)
    _show("Versions", ", ".join([f"Python {platform.python_version()}", *map(_version, _PACKAGES)]))
    _show("Machine", str(Machine.here()))

    from forerun.ops import create_ops
    from forerun.ops.devices import describe_gpus

    for gpu in describe_gpus():
        _show("GPU", gpu)
    ops = create_ops(config.backend, config.device, config.threads)
    _show("Back end", f"{ops.name} on {ops.device}")
    _show("Controller", "compiled" if HAS_COMPILED_TREES else "missing: install Forerun again with a C++ compiler")
    if not ops.has_self_check:
        _show("Self-check", "only the cuda back end has one")
    elif not _check(ops, config):
        raise ModelError("The self-check failed, so on this GPU Forerun falls back to plain PyTorch. Please report it.")
    if time is not None:
        _time(config)


def _show(label: str, text: str) -> None:
    print(f"{label + ':':<12}{printable(text)}", flush=True)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _check(ops: "Ops", config: EngineConfig) -> bool:
    from forerun.startup.check_model import usual_branches
    from forerun.startup.selfcheck import self_check

    dtype = config.dtype_for(ops.platform.library_dtype)
    storage = config.quantization or dtype
    _show("Self-check", f"{storage} weights, {dtype} cache")
    passed = True
    for check, fault in self_check(ops, True, dtype, storage, usual_branches()):
        print(printable(f"  FAILED    {check}: {fault}" if fault else f"  ok        {check}"), flush=True)
        passed &= fault is None
    return passed


def _time(config: EngineConfig) -> None:
    from forerun.bench.shapes import TREE_NODES, time_shape

    times = time_shape(config)
    rate, ratio = times.pass_bytes / times.token_seconds, times.tree_seconds / times.row_seconds
    plain = f"{1 / times.token_seconds:.1f} tokens/s, reading {rate / 1e9:.1f} GB/s"
    tree = (
        f"{TREE_NODES} nodes take {times.tree_seconds * 1e3:.2f} ms and one row {times.row_seconds * 1e3:.2f} ms: "
        f"{ratio:.2f} times"
    )
    tokens, seconds, library_seconds = times.prompt
    prompt = (
        f"{tokens} tokens take {seconds * 1e3:.1f} ms, {tokens / seconds:.0f} tokens/s, and their products alone "
        f"{library_seconds * 1e3:.1f} ms in {'cuBLAS' if times.bandwidth else 'PyTorch'}: "
        f"{library_seconds / seconds:.0%} of its speed"
    )
    if times.bandwidth:
        share = rate / times.bandwidth
        plain += f": {share:.0%} of the card's {times.bandwidth / 1e9:.0f} GB/s"
        plain += _verdict(f"{_BANDWIDTH_TARGET:.0%}", share >= _BANDWIDTH_TARGET)
        tree += _verdict(f"{_TREE_TARGET}", ratio <= _TREE_TARGET)
        prompt += _verdict(f"{_PROMPT_TARGET:.0%}", library_seconds / seconds >= _PROMPT_TARGET)
    _show("Timed", f"{config.model}, random weights, {times.context} tokens of context, {times.backend} back end")
    _show("Plain", plain)
    _show("Tree", tree)
    _show("Prompt", prompt)
    for tile, fault in times.tiles.items():
        _show("Tile", f"{tile}: " + (f"some products do without it, since {fault}" if fault else "the same bits"))


def _verdict(target: str, met: bool) -> str:
    return f" (the target for an 8B shape, {target}, is {'met' if met else 'MISSED'})"
