"""Times modes of decoding against each other, in interleaved runs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.bench.workload import batches
from forerun.config import SamplingParams
from forerun.errors import GenerationError, InputError
from forerun.files import Row
from forerun.outputs import RequestOutput
from forerun.text.prompting import encode_prompt

if TYPE_CHECKING:
    from forerun.llm import LLM

_WARM_UP = [{"role": "user", "content": "Explain in a few sentences how a bicycle's gears work."}]
_WARM_UP_TOKENS = 12


@dataclass(frozen=True, slots=True)
class Mode:
    """One way to decode. Modes may share an `LLM`."""

    llm: "LLM"
    params: SamplingParams


@dataclass(frozen=True, slots=True)
class Run:
    """One batch of prompts in one mode, from a cold prefix cache."""

    mode: str
    repeat: int
    batch: int
    rows: list[Row]
    outputs: list[RequestOutput]

    @property
    def task(self) -> str:
        tasks = {row.task or "other" for row in self.rows}
        return tasks.pop() if len(tasks) == 1 else "mixed"


def measure(
    modes: Mapping[str, Mode],
    rows: Sequence[Row],
    *,
    repeats: int = 1,
    batch_size: int = 1,
    raw: bool = False,
    on_run: Callable[[Run], None] | None = None,
) -> list[Run]:
    """Run each batch of `rows` in every mode before going on to the next, with the modes taking turns to go first.

    A row has the same seed in every mode and repeat, so that texts can be compared at any temperature.
    """
    groups = batches(rows, batch_size)
    requests = {
        name: [_request(mode, row, index, raw) for index, row in enumerate(rows)] for name, mode in modes.items()
    }
    for mode in modes.values():
        warm_up(mode)
    names = list(modes)
    runs = []
    for repeat in range(repeats):
        for batch, indices in enumerate(groups):
            first = (repeat + batch) % len(names)
            for name in names[first:] + names[:first]:
                outputs = _generate(modes[name].llm, [requests[name][index] for index in indices])
                runs.append(Run(name, repeat, batch, [rows[index] for index in indices], outputs))
                if on_run is not None:
                    on_run(runs[-1])
    return runs


def warm_up(mode: Mode) -> None:
    """Write a few untimed tokens, so that no mode pays for first touching the weights."""
    engine = mode.llm.engine
    tokens = encode_prompt(engine.tokenizer, _WARM_UP)[: max(1, engine.info.max_model_len // 2)]
    params = SamplingParams(temperature=0, max_tokens=_WARM_UP_TOKENS, ignore_eos=True, speculate=mode.params.speculate)
    _generate(mode.llm, [(tokens, params)])


def _request(mode: Mode, row: Row, index: int, raw: bool) -> tuple[list[int], SamplingParams]:
    engine = mode.llm.engine
    try:
        tokens = encode_prompt(engine.tokenizer, row.conversation(), raw)
        if len(tokens) >= engine.info.max_model_len:
            raise InputError(
                f"It has {len(tokens):,} tokens, but the model's context holds {engine.info.max_model_len:,}. "
                "Shorten or remove it."
            )
        params = row.params(mode.params)
    except InputError as error:
        raise InputError(f"The workload's prompt on line {row.line} cannot run. {error}") from None
    return tokens, params if params.seed is not None else dataclasses.replace(params, seed=index)


def _generate(llm: "LLM", requests: list[tuple[list[int], SamplingParams]]) -> list[RequestOutput]:
    llm.reset_prefix_cache()
    outputs = llm.generate([tokens for tokens, _ in requests], [params for _, params in requests], use_tqdm=False)
    for output in outputs:
        if output.error is not None:
            raise GenerationError(output.error)
    return outputs
