"""One worker on several devices: tensor parallelism, and a drafter with a device of its own."""

from forerun.parallel.executor import ParallelExecutor

__all__ = ["ParallelExecutor"]
