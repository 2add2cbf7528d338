"""What one run measures with."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp import LlamaCpp
from forerun import SamplingParams
from forerun.bench import read_workload
from forerun.bench.workload import BUILT_IN

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build/benchmarks"


@dataclass(frozen=True)
class Settings:
    prompts: Path = BUILT_IN
    tokens: int = 64
    """The most in one answer."""
    repeats: int = 3
    llama_cpp: LlamaCpp | None = None
    scratch: Path = BUILD
    """Holds temporary files of gigabytes, for which the system's folder may be too small or in memory."""

    @property
    def greedy(self) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=self.tokens)

    def text(self) -> str:
        """All the prompts, joined."""
        rows = read_workload(self.prompts)
        return "\n\n".join(str(message["content"]) for row in rows for message in row.conversation())

    def described(self) -> dict[str, Any]:
        """All that must be the same for figures to stand beside each other."""
        requests = [(row.task, row.request) for row in read_workload(self.prompts)]
        return {
            "prompts": "built-in" if self.prompts == BUILT_IN else self.prompts.name,
            "prompts_digest": hashlib.sha256(repr(requests).encode()).hexdigest()[:12],
            "tokens": self.tokens,
            "repeats": self.repeats,
            "llama_cpp": self.llama_cpp and self.llama_cpp.version(),
        }
