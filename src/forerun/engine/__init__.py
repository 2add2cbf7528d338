"""Requests in, text out. `EngineCore` runs the steps, and `Engine` loads a model and gives its core a thread."""

from forerun.engine.core import EngineCore, EngineStats
from forerun.engine.engine import Engine
from forerun.engine.executor import Executor
from forerun.engine.request import Request

__all__ = ["Engine", "EngineCore", "EngineStats", "Executor", "Request"]
