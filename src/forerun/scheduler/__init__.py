"""Who runs in each step, and on which pages. It knows nothing of models or trees."""

from forerun.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
