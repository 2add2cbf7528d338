"""The back end on the C++ core. Importing it raises ImportError where the core was not built."""

from forerun.ops.cpu._core import instruction_sets
from forerun.ops.cpu.backend import CpuOps

__all__ = ["CpuOps", "instruction_sets"]
