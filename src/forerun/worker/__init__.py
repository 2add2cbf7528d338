"""Runs one step on one device."""

from forerun.worker.loading import load_worker
from forerun.worker.worker import Worker

__all__ = ["Worker", "load_worker"]
