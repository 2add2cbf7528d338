"""How does the gain shrink as a batch fills the machine's arithmetic?"""

from itertools import islice

from benchmarks.models import SMOL_1_7B, load, weights_at
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.parts.earlier_answers import letter, questions
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table
from benchmarks.timing import DEFAULT, PLAIN, by_task, time_modes
from forerun.bench import EngineMode, read_workload
from forerun.files import Row

SIZES = (1, 4, 16)


def measure(settings: Settings, model: str) -> Figures:
    """Every size answers the same prompts. Requests for letters make up for those that the workload lacks."""
    extra = [Row(0, "letter", "letter", {"messages": messages}) for messages in islice(questions(letter), max(SIZES))]
    rows, figures = [*read_workload(settings.prompts), *extra][: max(SIZES)], {}
    with load(settings, model, weights_at(settings, 4)) as llm:
        modes = {PLAIN: EngineMode(llm, speculate=False), DEFAULT: EngineMode(llm)}
        for size in SIZES:
            runs = time_modes(modes, [rows], settings.greedy, batch_size=size)
            figures[str(size)] = {mode: by_task(runs, mode)[None].throughput for mode in modes}
    return figures


def _table(results: Results) -> str:
    def cells(own: Figures) -> list[str]:
        return [number(own[DEFAULT]), number(own[PLAIN]), number(own[DEFAULT] / own[PLAIN])]

    ((_, figures),) = results
    return table(
        ["Requests at once", "Tokens a second, prompts' time included", "Plain", "Over plain"],
        [[str(size), *(cells(figures[str(size)]) if figures else [MISSING])] for size in SIZES],
    )


PART = Part("batches", [Unit(SMOL_1_7B, "4 bits", measure)], {"batches": _table})
