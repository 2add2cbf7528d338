"""From settings to a ready worker: the memory budget, the choice of drafter, and the self-check."""

from forerun.startup.loading import load_worker

__all__ = ["load_worker"]
