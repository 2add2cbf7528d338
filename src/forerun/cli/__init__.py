"""The `forerun` command. Nothing here imports torch until a model loads, so help and bad arguments answer at once."""

from collections.abc import Sequence
from typing import Annotated

import typer

from forerun.cli.bench import bench
from forerun.cli.chat import chat
from forerun.cli.doctor import doctor
from forerun.cli.exits import Commands
from forerun.cli.generate import generate
from forerun.cli.help import GroupedHelp
from forerun.cli.plan import plan
from forerun.cli.serve import ServeCommand, serve
from forerun.cli.stored import list_models, pull, rm
from forerun.cli.terminal import prepare_terminal
from forerun.cli.train import train
from forerun.version import installed_version

app = typer.Typer(
    cls=Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # The boxed help cuts long flags short at 80 columns.
)
app.command(cls=GroupedHelp)(generate)
app.command(cls=GroupedHelp)(chat)
app.command(cls=ServeCommand)(serve)
app.command(cls=GroupedHelp)(pull)
app.command("list", cls=GroupedHelp)(list_models)
app.command(cls=GroupedHelp)(rm)
app.command(cls=GroupedHelp)(train)
app.command(cls=GroupedHelp)(bench)
app.command(cls=GroupedHelp)(plan)
app.command(cls=GroupedHelp)(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"forerun {installed_version()}")
        raise typer.Exit


@app.callback()
def _forerun(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Speculative decoding that writes the same text as plain decoding, faster."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit with its status."""
    with prepare_terminal():
        app(args=arguments, prog_name="forerun")
