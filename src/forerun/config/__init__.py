"""Settings: frozen dataclasses, declared once and checked at the edge. Each field is also a command-line flag."""

from forerun.config.engine import EngineConfig
from forerun.config.sampling import SamplingParams
from forerun.config.speculation import SpeculationConfig

__all__ = ["EngineConfig", "SamplingParams", "SpeculationConfig"]
