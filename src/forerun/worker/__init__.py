"""Runs one step on one device."""

from forerun.worker.worker import Worker

__all__ = ["Worker"]
