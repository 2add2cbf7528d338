"""What does each half of the default bring alone: the sibling, and lookup?"""

from benchmarks.models import SMOL_1_7B, weights_at
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table, with_range, worst_task
from benchmarks.timing import engines, gain, prompts_by_repeat, time_modes, with_brief_plain

_DRAFTERS = {"sibling": {"speculative_config": {"lookup": False}}, "lookup": {"speculative_model": "[ngram]"}}


def measure(settings: Settings, model: str) -> Figures:
    with engines(settings, model, weights_at(settings, 4), _DRAFTERS) as modes:
        runs = time_modes(with_brief_plain(modes, settings), prompts_by_repeat(settings, model), settings.greedy)
        sizes = {name: modes[name].llm.engine.info.draft_weight_bytes for name in _DRAFTERS}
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
