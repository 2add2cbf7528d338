"""How much of the greedy gain is kept when the text is sampled?"""

import dataclasses

from benchmarks.models import LARGE, load, weights_at, without_thinking
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import number, unit_table
from benchmarks.timing import gain, prompts_by_repeat, time_modes
from forerun.bench import EngineMode
from forerun.bench.mode import WARM_UP
from forerun.bench.summary import ratio
from forerun.files import Row

TEMPERATURE = 0.8
_PLAIN_TOKENS = 16


def measure(settings: Settings, model: str) -> Figures:
    """Sampling slows plain decoding too. That is timed on one short prompt, since it does not depend on the text."""
    short = without_thinking(model, [Row(1, 1, None, {"messages": WARM_UP.messages})])
    few = dataclasses.replace(settings.greedy, max_tokens=_PLAIN_TOKENS, ignore_eos=True, speculate=False)
    with load(settings, model, weights_at(settings, 4)) as llm:
        modes = {"greedy": EngineMode(llm), "sampled": EngineMode(llm, temperature=TEMPERATURE)}
        default = gain(time_modes(modes, prompts_by_repeat(settings, model), settings.greedy), "sampled", "greedy")
        plain = gain(time_modes(modes, [short] * (settings.repeats + 1), few), "sampled", "greedy")
    return {"default": default, "plain": plain, "kept": ratio(default["speed_up"], plain["speed_up"])}


def _table(results: Results) -> str:
    header = ["Model", "Weights", f"Share of the speed-up kept at temperature {TEMPERATURE}"]
    return unit_table(header, results, lambda figures: [number(figures["kept"])])


PART = Part("sampled", [Unit(model, "4 bits", measure) for model in LARGE], {"sampled": _table})
