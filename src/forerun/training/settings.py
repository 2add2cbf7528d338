"""What to train a head on, and for how long. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.files.samples import Sample

TeacherQuantization = Literal["auto", "none", "int8", "int4"]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The limits count what earlier runs into the same folder have done, so raising one goes on from there."""

    output: Path | None = None
    """By default the target's folder in the user's cache."""
    samples: Sequence[Sample] = ()
    minutes: float = 30.0
    tokens: int | None = None
    """Most tokens for the target to score."""
    epochs: int = 6
    teacher_quantization: TeacherQuantization = "auto"
    exit_layer: int | None = None
    """By default the one that is expected to be fastest, which may be 0."""
