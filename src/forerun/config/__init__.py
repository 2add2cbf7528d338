"""Settings: pydantic dataclasses, checked at the edge. Each documented field is also a command-line flag."""

from forerun.config.engine import EngineConfig
from forerun.config.sampling import RequestOutputKind, SamplingParams
from forerun.config.speculation import SpeculationConfig
from forerun.config.structured import StructuredOutputsParams

__all__ = ["EngineConfig", "RequestOutputKind", "SamplingParams", "SpeculationConfig", "StructuredOutputsParams"]
