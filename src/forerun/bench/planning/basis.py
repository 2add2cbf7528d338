"""What a plan rests on: a replica that was measured or estimated, and the sentence that says which."""

import dataclasses
from typing import NamedTuple

from forerun.bench.planning.simulation import Lengths
from forerun.bench.report import Replica, Report
from forerun.config import EngineConfig


class Basis(NamedTuple):
    replica: Replica
    description: str
    is_estimate: bool


def measured(report: Report, max_num_seqs: int | None) -> Basis:
    replica = dataclasses.replace(report.replica, max_num_seqs=max_num_seqs or report.replica.max_num_seqs)
    where = report.card or report.machine
    words = f"Measured: {report.model} with the drafter {report.best}, on {where}."
    if replica.gains is None:
        words += " The benchmark was too short to show what speculation gains, so none is counted."
    elif (largest := round(replica.gains.sequences[-1])) < replica.most_running:
        words += f" Speculation was timed on batches up to {largest}, and is taken to gain nothing from {2 * largest}."
    if report.gaps:
        words += f" The benchmark is incomplete. {' '.join(report.gaps)}"
    return Basis(replica, words + _state_limit(replica), is_estimate=False)


def estimated(config: EngineConfig, machine: str | Report, assumed: dict[str, float], lengths: Lengths) -> Basis:
    """`machine` is what --hardware takes, or a benchmark that ran on it. `assumed` are fields of `Guessing`."""
    from forerun.bench.planning.roofline import ARITHMETIC_SHARE, BANDWIDTH_SHARE, Guessing, Hardware, estimate
    from forerun.checkpoints.checkpoint import Checkpoint
    from forerun.runtime.spec import read_spec

    if isinstance(machine, str):
        hardware = Hardware.parse(machine)
        speeds = f"{BANDWIDTH_SHARE:.0%} of the rated bandwidth and {ARITHMETIC_SHARE:.0%} of the rated arithmetic"
    else:
        hardware, speeds = Hardware.measured(machine), f"the bandwidth and arithmetic that {machine.model} reached"
    guessing, spec = Guessing(**assumed), read_spec(Checkpoint.open_dummy(config.model))
    words = (
        f"ROOFLINE ESTIMATE, not a measurement: {config.model} in {config.quantization or spec.dtype} on "
        f"{config.tensor_parallel_size} x {hardware.name}. It assumes {speeds}, no time for sums between devices, and "
        f"a drafter that takes no memory, is right {guessing.acceptance:.0%} of the time and costs "
        f"{guessing.cost:.0%} of a step for each level."
    )
    replica = estimate(config, spec, hardware, guessing, lengths.prompt + lengths.answer // 2)
    return Basis(replica, words + _state_limit(replica), is_estimate=True)


def _state_limit(replica: Replica) -> str:
    if replica.most_running == replica.max_num_seqs:
        return ""
    return f" A replica has slots for the recurrent state of {replica.states:,} requests, so no more run at once."
