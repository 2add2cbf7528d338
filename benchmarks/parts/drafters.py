"""What does each half of the default bring alone: the sibling, and lookup?"""

from benchmarks.models import SMOL_1_7B, engine_arguments, weights_at
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table, with_range, worst_task
from benchmarks.timing import PLAIN, brief_plain, gain, prompts_by_repeat, time_modes
from forerun.bench.lineup import Lineup
from forerun.config import EngineConfig

_DRAFTERS = {"sibling": {"speculative_config": {"lookup": False}}, "lookup": {"speculative_model": "[ngram]"}}


def measure(settings: Settings, model: str) -> Figures:
    target = engine_arguments(settings, model, weights_at(settings, 4))
    with Lineup() as lineup:
        for name, arguments in _DRAFTERS.items():
            lineup.add(name, EngineConfig(**target, **arguments))
        modes = {PLAIN: brief_plain(lineup.modes["lookup"].llm, settings), **lineup.modes}
        runs = time_modes(modes, prompts_by_repeat(settings, model), settings.greedy)
        sizes = {name: mode.llm.engine.info.draft_weight_bytes for name, mode in lineup.modes.items()}
    return {name: gain(runs, name) | {"weights_mb": size / 1e6} for name, size in sizes.items()}


def _table(results: Results) -> str:
    def cells(own: Figures) -> list[str]:
        return [with_range(own), worst_task(own), number(own["tokens_per_pass"]), f"{own['weights_mb']:.0f}"]

    ((_, figures),) = results
    return table(
        ["Drafter alone", "Over plain", "Worst task", "Tokens a pass", "Its weights, MB"],
        [[name.capitalize(), *(cells(figures[name]) if figures else [MISSING])] for name in _DRAFTERS],
    )


PART = Part("drafters", [Unit(SMOL_1_7B, "4 bits", measure)], {"drafters": _table})
