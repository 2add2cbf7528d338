"""`forerun generate`: one prompt, or a file of them."""

import dataclasses
import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer

from forerun.bench import EngineMode
from forerun.chat.asking import Asking
from forerun.chat.defaults import SamplingDefaults
from forerun.chat.turn import Turn
from forerun.cli.answer import Answer
from forerun.cli.flags import TypedSampling, settings_as_flags
from forerun.cli.job import run_job
from forerun.cli.loading import load, require_speculation
from forerun.cli.options import Color, Encoding, Raw, ReasoningEffort, Stats, System
from forerun.cli.terminal import notice
from forerun.cli.trace import trace_page
from forerun.config import EngineConfig
from forerun.errors import GenerationError, InputError
from forerun.files.destinations import check_destination
from forerun.files.encoding import decode
from forerun.files.templates import PromptTemplate
from forerun.jobs import records
from forerun.jobs.job import Input
from forerun.llm import LLM


@settings_as_flags()
def generate(
    config: EngineConfig,
    sampling: TypedSampling,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt; by default, standard input.")
    ] = None,
    raw: Raw = False,
    system: System = None,
    reasoning_effort: ReasoningEffort = None,
    color: Color = None,
    stats: Stats = False,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print the result as a record, not as text. --logprobs and --prompt-logprobs need it."
        ),
    ] = False,
    compare: Annotated[
        bool,
        typer.Option(
            "--compare",
            help="Write the answer plainly, then with speculation, and show both speeds. It fails if the texts differ.",
        ),
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write a self-contained HTML page with the text coloured by source and each pass's tree of guesses.",
        ),
    ] = None,
    input: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Answer each row of a text, JSON Lines, JSON, CSV or OpenAI Batch file."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where the results go, as JSON Lines or .csv. A rerun does only what is left."
        ),
    ] = None,
    encoding: Encoding = None,
    prompt_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of --input that holds the prompts.")
    ] = None,
    prompt_template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Make each row's prompt from its columns: 'Translate: {text}'.")
    ] = None,
    data_column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A column of --input that is data, not a setting. May be repeated."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run again the rows that --output records as failed.")
    ] = False,
) -> None:
    """Answer a prompt, or every row of a file.

    The answer streams to standard output, and its speed and acceptance follow on standard error. With --n, the other
    samples follow the first. A terminal gets control characters spelled out, and a pipe gets the exact text.
    """
    _refuse_together("--raw", raw, {"--system": system is not None, "--reasoning-effort": reasoning_effort is not None})
    _refuse_together("--prompt-column", prompt_column is not None, {"--prompt-template": prompt_template is not None})
    asking = Asking(system=system, raw=raw, effort=reasoning_effort, sampling=sampling)
    if input is not None or output is not None:
        if input is None or output is None:
            raise InputError("--input and --output go together: a file of prompts, and a file for their results.")
        one_answer = {"a PROMPT": prompt is not None, "--trace": trace is not None, "--color": bool(color)}
        _refuse_together("--input", True, one_answer | {"--compare": compare, "--json": as_json, "--stats": stats})
        template = None if prompt_column is None else PromptTemplate.of_column(prompt_column)
        template = template if prompt_template is None else PromptTemplate.parse(prompt_template)
        if template is not None and data_column:
            raise InputError("With --prompt-column or --prompt-template every column is data. Leave out --data-column.")
        run_job(config, asking, Input(input, encoding, template, data_column or ()), output, retry_failed)
        return

    for flag, given in (
        ("--retry-failed", retry_failed),
        ("--data-column", bool(data_column)),
        ("--prompt-column", prompt_column is not None),
        ("--prompt-template", prompt_template is not None),
    ):
        if given:
            raise InputError(f"{flag} is for a file of prompts. Add --input and --output, or leave it out.")
    params = SamplingDefaults().params(sampling)
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise InputError("Log-probabilities have no place in plain text. Add --json.")
    _refuse_together("--n", params.n > 1, {"--trace": trace is not None, "--compare": compare})
    _refuse_together("--json", as_json, {"--compare": compare, "--color": bool(color)})
    _refuse_together("--compare", compare, {"--prefix-cache-dir": config.prefix_cache_dir is not None})  # it resets
    if compare:
        require_speculation(config, params)
    if trace is not None:
        check_destination(trace)
    prompt = _read_prompt(prompt, encoding)

    with load(config, raw) as llm:
        seed = {"seed": secrets.randbits(31)} if compare and params.seed is None else {}
        params = asking.defaults(llm.engine.generation_config).params(seed)
        turn = asking.turn(llm.template, [*asking.opening, {"role": "user", "content": prompt}], params)
        plain = None
        if compare:
            plain = _write_plainly(llm, turn, color)
            notice("\nWith speculation", style="bold")
        answer = Answer(llm, turn, trace=trace is not None)
        answer.write(color, quiet=as_json)
        if as_json:
            print(records.line(records.result(answer.output)), end="")
        answer.report(stats)
        if trace is not None:
            trace.write_text(trace_page(config.model, prompt, answer, llm.engine.tokenizer), encoding="utf-8")
            notice(f"The trace is in {trace}.", style="dim")
        if plain is not None:
            _compare(plain, answer, config)


def _refuse_together(flag: str, given: bool, others: dict[str, bool]) -> None:
    for other, also_given in others.items():
        if given and also_given:
            raise InputError(f"{flag} does not go with {other}. Leave one of them out.")


def _read_prompt(argument: str | None, encoding: str | None) -> str:
    prompt = argument
    if prompt is None or prompt == "-":
        if sys.stdin.isatty():
            notice("Type the prompt, and end it with Ctrl-D on a line of its own.", style="dim")
        prompt = decode(sys.stdin.buffer.read(), "Standard input", encoding).removesuffix("\n")
    else:
        _refuse_together("--encoding", encoding is not None, {"a PROMPT": True})
    if not prompt.strip():
        raise InputError("The prompt is empty. Give one after the model, or on standard input.")
    return prompt


def _write_plainly(llm: LLM, turn: Turn, color: bool | None) -> Answer:
    """Leaves the prefix cache as cold for the next answer as it was for this one."""
    EngineMode(llm).warm_up()
    llm.reset_prefix_cache()
    notice("\nPlain decoding", style="bold")
    answer = Answer(llm, dataclasses.replace(turn, params=dataclasses.replace(turn.params, speculate=False)))
    answer.write(color)
    answer.report(detailed=False)
    llm.reset_prefix_cache()
    return answer


def _compare(plain: Answer, speculative: Answer, config: EngineConfig) -> None:
    if plain.output.outputs[0].token_ids == speculative.output.outputs[0].token_ids:
        verdict = "The texts are the same, token for token."
    elif config.speculation.verification == "rejection":
        verdict = "The texts differ, as they may under rejection sampling."
    else:
        raise GenerationError(
            "The two texts differ. Only the reference back end may do that; "
            "on any other it is a bug, so please report it."
        )
    if plain.speed and speculative.speed:
        verdict += (
            f"\n{plain.speed:.1f} tokens/s plain, {speculative.speed:.1f} with speculation: "
            f"{speculative.speed / plain.speed:.2f} times as fast."
        )
    notice(f"\n{verdict}", style="bold")
