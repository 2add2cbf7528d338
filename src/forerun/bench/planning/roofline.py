"""A replica that nobody measured: a step takes as long as its bytes or its arithmetic, whichever is slower."""

import math
from dataclasses import dataclass, replace
from typing import Self

from forerun.bench.costs import Gains, StepCosts
from forerun.bench.report import Replica, Report
from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.ops.cuda.platform import step_sizes
from forerun.ops.platform import Memory
from forerun.runtime.footprint import Footprint
from forerun.runtime.spec import ModelSpec, check_split
from forerun.startup.budget import Budget

BANDWIDTH_SHARE = 0.75
ARITHMETIC_SHARE = 0.5
"""Of a card's rated figures, what kernels are assumed to reach."""

# NVIDIA's figures: GB, GB/s, and dense 16-bit TFLOP/s. The first three are the SXM boards.
CARDS = {
    "h200": (141, 4800, 989),
    "h100": (80, 3350, 989),
    "a100": (80, 2039, 312),
    "l40s": (48, 864, 362),
    "l4": (24, 300, 121),
}
_DEEPEST = 8
_EVERY_EXPERT = 1 << 20  # rows


@dataclass(frozen=True)
class Hardware:
    """One device: bytes, and the bytes and operations a second that kernels reach on it."""

    name: str
    memory: float
    bandwidth: float
    arithmetic: float
    backend: str = "cuda"
    is_card: bool = True

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            memory, bandwidth, arithmetic = CARDS.get(text.lower()) or map(float, text.split(","))
            if not all(1e-3 <= figure <= 1e9 for figure in (memory, bandwidth, arithmetic)):
                raise ValueError
        except ValueError:
            raise InputError(
                f"--hardware takes one of {', '.join(CARDS)}, or a device's GB, GB/s and TFLOP/s, such as "
                f"80,3350,989; not {text!r}."
            ) from None
        name = text.upper() if text.lower() in CARDS else f"a device of {memory:g} GB"
        return cls(name, memory * 1e9, BANDWIDTH_SHARE * bandwidth * 1e9, ARITHMETIC_SHARE * arithmetic * 1e12)

    @classmethod
    def measured(cls, report: Report) -> Self:
        """All that the benchmark ran on, as one device, at the speeds that its steps reached."""
        costs, name = report.replica.costs, report.card or report.machine.processor
        arithmetic = report.pass_flops * costs.rows[-1] / costs.seconds[-1]
        bandwidth = report.pass_bytes / costs.seconds[0]
        return cls(name, report.memory_bytes, bandwidth, arithmetic, report.replica.backend, bool(report.card))


@dataclass(frozen=True)
class Guessing:
    """What is assumed of a drafter."""

    acceptance: float = 0.7
    """The chance that each guess of a chain is right, given that those before it were."""
    cost: float = 0.1
    """Of one level of guesses, over that of a plain step."""


def estimate(config: EngineConfig, spec: ModelSpec, hardware: Hardware, guessing: Guessing, context: int) -> Replica:
    """`config.tensor_parallel_size` devices, whose sums cost nothing. `context` is a request's mean length."""
    if hardware.is_card:
        config = config.with_defaults(**step_sizes(hardware.name, hardware.memory))
    ranks, dtype = config.tensor_parallel_size, config.dtype_for(spec.dtype)
    check_split(config.model, spec, ranks, "--tensor-parallel-size")
    part, storage = spec.part(0, ranks), config.quantization or dtype
    usable = hardware.memory * config.memory_share
    if part.weight_bytes(storage) >= usable:
        weights = spec.weight_bytes(storage)
        raise ModelError(
            f"The weights of {config.model} do not fit: they take {weights / 1e9:,.1f} GB in {storage}, and "
            f"{ranks} x {hardware.name} may use {ranks * usable / 1e9:,.1f} GB. They need at least "
            f"{max(math.ceil(weights / usable), ranks + 1)} (--tensor-parallel-size), or --quantization."
        )
    memory = Memory(int(hardware.memory), int(hardware.memory))
    sizes, max_model_len = Budget(config, spec, dtype, memory).cache(Footprint())

    row = (part.pass_flops + 2 * part.output.size) / hardware.arithmetic
    # The weights that a pass reads grow with its rows only where those choose experts.
    knee = max(part.pass_bytes(storage, _EVERY_EXPERT) / hardware.bandwidth / row, 1)
    counts = [2**power for power in range(math.ceil(math.log2(knee)))] if spec.has_experts else []
    seconds = [max(part.pass_bytes(storage, count) / hardware.bandwidth, count * row) for count in counts]
    cache = config.cache_dtype_for(dtype)
    (read, use), (sliding_read, sliding_use) = (part.attention_cost(cache, sliding) for sliding in (False, True))
    costs = StepCosts(
        rows=[*counts, knee],
        seconds=[*seconds, knee * row],
        key_read=read / hardware.bandwidth,
        key_use=use / hardware.arithmetic,
        window=spec.window,
        window_read=sliding_read / hardware.bandwidth,
        window_use=sliding_use / hardware.arithmetic,
        state=2 * part.state_bytes / hardware.bandwidth,  # it is read, and written back
    )
    replica = Replica(
        backend=hardware.backend,
        pages=sizes.pages,
        max_model_len=max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        prefix_caching=config.enable_prefix_caching,
        costs=costs,
        gains=None,
        window_pages=sizes.window_pages,
        states=sizes.states,
        saved_states=sizes.saved_states,
    )
    return replace(replica, gains=_gains(costs, guessing, context, replica.most_running))


def _gains(costs: StepCosts, guessing: Guessing, context: int, most: int) -> Gains:
    """At each batch size the best chain, which may be none, as the controller would choose."""

    def chain(sequences: int, depth: int) -> tuple[float, float]:
        plain, verifying = (costs.step([(rows, context)] * sequences) for rows in (1, 1 + depth))
        return sum(guessing.acceptance**level for level in range(depth + 1)), verifying / plain + depth * guessing.cost

    sizes = range(1, most + 1)
    best = [max((chain(n, depth) for depth in range(_DEEPEST + 1)), key=lambda x: x[0] / x[1]) for n in sizes]
    return Gains(list(sizes), [tokens for tokens, _ in best], [stretch for _, stretch in best])
