"""`forerun chat`: a conversation in the terminal."""

import sys
from dataclasses import fields
from typing import Annotated

import typer

from forerun.chat.asking import Asking
from forerun.cli.dialogue.keyboard import read_messages
from forerun.cli.dialogue.partners import LocalPartner, Message, Partner
from forerun.cli.flags import NO_MODEL, TypedSampling, settings_as_flags
from forerun.cli.loading import load
from forerun.cli.options import Color, Encoding, ReasoningEffort, Stats, System
from forerun.cli.terminal import notice
from forerun.config import EngineConfig
from forerun.errors import GenerationError, InputError

_HELP = """\
Enter       Send the message. A pasted block is one message.
Alt-Enter   Begin a new line.
Up, Ctrl-R  Recall or search earlier messages.
Ctrl-C      Stop an answer, or clear the line.
/reset      Forget the conversation.
/help       Show this.
/exit       End, as Ctrl-D does."""


@settings_as_flags(without=("n", "logprobs", "prompt_logprobs"), model=NO_MODEL)
def chat(
    config: EngineConfig,
    sampling: TypedSampling,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="Talk to this running server. MODEL is then one of its names, or left out."
        ),
    ] = None,
    system: System = None,
    reasoning_effort: ReasoningEffort = None,
    color: Color = None,
    stats: Stats = False,
    encoding: Encoding = None,
) -> None:
    """Talk with a model, here or on a server.

    Ctrl-C stops an answer, /help lists the commands, and Ctrl-D ends it.
    """
    if encoding is not None and sys.stdin.isatty():
        raise InputError("--encoding is for messages from a pipe or a file. Leave it out.")
    asking = Asking(system=system, effort=reasoning_effort, sampling=sampling)
    if url is not None:
        from forerun.cli.dialogue.remote import RemotePartner

        _refuse_local_flags(config, stats)
        model = None if config.model == NO_MODEL else config.model
        _converse(RemotePartner(url, model, asking, color), encoding)
    elif config.model == NO_MODEL:
        raise InputError("Name a MODEL, or give the --url of a running server.")
    else:
        with load(config.learning_by_default(), raw=False) as llm:
            _converse(LocalPartner(llm, asking, color, stats), encoding)


def _refuse_local_flags(config: EngineConfig, stats: bool) -> None:
    unset = EngineConfig(model=config.model, seed=config.seed)
    given = [each.name for each in fields(config) if getattr(config, each.name) != getattr(unset, each.name)]
    for name in [*given, *["stats"] * stats]:
        raise InputError(f"--{name.replace('_', '-')} is for a model that runs here. Leave out that or --url.")


def _converse(partner: Partner, encoding: str | None) -> None:
    history: list[Message] = []
    notice("Ctrl-C stops an answer, /help lists the commands, and Ctrl-D ends it.", style="dim")
    for text in read_messages(("/exit", "/help", "/reset"), encoding):
        if text == "/exit":
            return
        if text == "/help":
            notice(_HELP, style="dim")
        elif text == "/reset":
            history = []
            notice("The conversation is forgotten.", style="dim")
        else:
            history += _exchange(partner, history, {"role": "user", "content": text})


def _exchange(partner: Partner, history: list[Message], question: Message) -> list[Message]:
    """What the conversation gains: nothing, unless some of an answer has come."""
    answer = {"role": "assistant", "content": ""}
    try:
        partner.answer([*history, question], answer)
    except KeyboardInterrupt:
        notice("Stopped.", style="dim")
    except (InputError, GenerationError) as error:
        if partner.is_dead:
            raise
        notice(f"Error: {error}" + (" /reset starts a new conversation." if history else ""), style="red")
        return []
    return [question, answer] if partner.remembers and (answer["content"] or len(answer) > 2) else []
