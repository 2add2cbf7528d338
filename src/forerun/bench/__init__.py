"""Compares ways of decoding on one workload: `summarize(measure(modes, read_workload()))`."""

from forerun.bench.runs import Mode, Run, measure
from forerun.bench.summary import Summary, summarize
from forerun.bench.workload import read_workload

__all__ = ["Mode", "Run", "Summary", "measure", "read_workload", "summarize"]
