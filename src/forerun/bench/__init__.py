"""Compares ways of decoding on one workload: `summarize(measure(modes, read_workload(), params))`."""

from forerun.bench.local import EngineMode
from forerun.bench.mode import Mode, Reply
from forerun.bench.runs import Run, measure
from forerun.bench.summary import Summary, summarize
from forerun.bench.workload import read_workload

__all__ = ["EngineMode", "Mode", "Reply", "Run", "Summary", "measure", "read_workload", "summarize"]
