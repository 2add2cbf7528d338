"""`forerun chat`: a conversation in the terminal."""

import sys
from contextlib import suppress

from forerun.cli.answer import Answer
from forerun.cli.flags import settings_as_flags
from forerun.cli.loading import load
from forerun.cli.options import Color, Stats, System
from forerun.cli.terminal import notice
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import GenerationError, InputError


@settings_as_flags(without=("n", "logprobs", "prompt_logprobs"), max_tokens=None)
def chat(
    config: EngineConfig, params: SamplingParams, system: System = None, color: Color = None, stats: Stats = False
) -> None:
    """Talk with a model.

    Ctrl-C stops an answer, /reset forgets the conversation, and /exit or Ctrl-D ends it.
    """
    opening = [] if system is None else [{"role": "system", "content": system}]
    history: list[dict[str, str]] = []
    with load(config, raw=False) as llm:
        llm.template.encode([*opening, {"role": "user", "content": "Hello"}])  # A refused --system ends it here.
        notice("Ctrl-C stops an answer, /reset forgets the conversation, and /exit or Ctrl-D ends it.", style="dim")
        while (line := _read_line()) not in (None, "/exit"):
            if line == "/reset":
                history = []
                notice("The conversation is forgotten.", style="dim")
            if not line or line == "/reset":
                continue
            question = {"role": "user", "content": line}
            try:
                answer = Answer(llm, llm.template.encode([*opening, *history, question]), params)
                try:
                    answer.write(color)
                    answer.report(stats)
                except KeyboardInterrupt:
                    notice("Stopped.", style="dim")
            except (InputError, GenerationError) as error:
                if llm.engine.failure is not None:
                    raise
                notice(f"Error: {error}" + (" /reset starts a new conversation." if history else ""), style="red")
                continue
            if llm.engine.tokenizer.has_chat_template and (text := answer.output.outputs[0].text):
                history += [question, {"role": "assistant", "content": text}]


def _read_line() -> str | None:
    """The user's next message, or None at the end of the input."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` editing and history.)
    try:
        return input("\n> " if interactive else "").strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InputError("Standard input is not text in this terminal's encoding. Convert it to UTF-8.") from None
