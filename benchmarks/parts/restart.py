"""How much sooner does a long prompt's first token come after a restart, with the prefix cache on disk?"""

import os
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.models import SMOL_1_7B, engine_arguments, weights_at
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.processes import in_new_process, temporary_folder
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table
from forerun import LLM, SamplingParams

PROMPT = 4000
_ANSWER = SamplingParams(temperature=1, seed=0, max_tokens=16, ignore_eos=True)


def measure(settings: Settings, model: str) -> Figures:
    """Each start is a new process. Before the last, the system drops its copies of the files, as a reboot would."""
    with temporary_folder(settings.scratch) as folder:
        arguments = engine_arguments(settings, model, weights_at(settings, 4)) | {"prefix_cache_dir": str(folder)}
        starts = {name: in_new_process(_answer, arguments, settings.text()) for name in ("empty", "restart")}
        files = list(folder.glob("*/*"))
        if hasattr(os, "posix_fadvise"):
            for path in files:
                _drop_from_memory(path)
            starts["reboot"] = in_new_process(_answer, arguments, settings.text())
        return {
            "seconds": {name: seconds for name, (seconds, _) in starts.items()},
            "disk_mb": sum(path.stat().st_size for path in files) / 1e6,
            "same_text": all(tokens == starts["empty"][1] for _, tokens in starts.values()),
        }


def _answer(arguments: dict[str, Any], text: str) -> tuple[float, list[int]]:
    """The seconds until its first token, and all its tokens."""
    with LLM(**arguments) as llm:
        prompt = list(islice(cycle(llm.engine.tokenizer.encode(text)), PROMPT))
        began = time.perf_counter()
        updates = list(llm.stream(prompt, _ANSWER))
    return updates[0].time - began, [token for update in updates for token in update.token_ids]


def _drop_from_memory(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _table(results: Results) -> str:
    def cells(figures: Figures) -> list[str]:
        times = [number(figures["seconds"].get(name)) for name in ("empty", "restart", "reboot")]
        return [*times, number(figures["disk_mb"]), "Yes" if figures["same_text"] else "No"]

    ((_, figures),) = results
    return table(
        ["Prompt tokens", "First token, s", "After a restart", "After a reboot", "MB on disk", "Same text"],
        [[f"{PROMPT:,}", *(cells(figures) if figures else [MISSING])]],
    )


PART = Part("restart", [Unit(SMOL_1_7B, "4 bits", measure)], {"restart": _table})
