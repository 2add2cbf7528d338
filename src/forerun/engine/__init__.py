"""Requests in, text out: the step loop, stop strings and executors."""

from forerun.engine.engine import Engine
from forerun.engine.executor import Executor
from forerun.engine.loop import EngineStats
from forerun.engine.request import Request

__all__ = ["Engine", "EngineStats", "Executor", "Request"]
