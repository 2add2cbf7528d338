"""`forerun chat`: a conversation in the terminal."""

import sys
from dataclasses import fields
from typing import Annotated

import typer

from forerun.chat.asking import Asking
from forerun.cli.dialogue.partners import LocalPartner
from forerun.cli.dialogue.session import Session
from forerun.cli.dialogue.settings import NOT_FOR_CHAT
from forerun.cli.flags import NO_MODEL, TypedSampling, settings_as_flags
from forerun.cli.loading import load
from forerun.cli.options import Color, Encoding, ReasoningEffort, Stats, System
from forerun.config import EngineConfig
from forerun.errors import InputError


@settings_as_flags(without=NOT_FOR_CHAT, model=NO_MODEL)
def chat(
    config: EngineConfig,
    sampling: TypedSampling,
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="Talk to this running server, with the key in FORERUN_API_KEY. MODEL is then one of its names, or "
            "left out. Only typed sampling flags are sent, and the engine's flags and --stats are refused.",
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
        Session(RemotePartner(url, model, color), asking).run(encoding)
    elif config.model == NO_MODEL:
        raise InputError("Name a MODEL, or give the --url of a running server.")
    else:
        with load(config.learning_by_default(), raw=False) as llm:
            Session(LocalPartner(llm, color, stats), asking).run(encoding)


def _refuse_local_flags(config: EngineConfig, stats: bool) -> None:
    unset = EngineConfig(model=config.model, seed=config.seed)
    given = [each.name for each in fields(config) if getattr(config, each.name) != getattr(unset, each.name)]
    for name in [*given, *["stats"] * stats]:
        raise InputError(f"--{name.replace('_', '-')} is for a model that runs here. Leave out that or --url.")
