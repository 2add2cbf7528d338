"""A conversation: its messages, its settings, and the commands that change them."""

import json
import os
from bisect import bisect_left
from pathlib import Path

from forerun.chat.asking import Asking
from forerun.cli.dialogue import saved
from forerun.cli.dialogue.keyboard import Command, read_messages
from forerun.cli.dialogue.partners import Message, Partner
from forerun.cli.dialogue.settings import changed, read_change, settings_of
from forerun.cli.terminal import notice
from forerun.errors import GenerationError, InputError
from forerun.files.destinations import check_destination

_COMMANDS = ("/exit", "/help", "/load", "/reset", "/save", "/set")
_HELP = """\
Enter            Send the message. A pasted block is one message.
Alt-Enter        Begin a new line.
Up, Ctrl-R       Recall or search earlier messages.
Ctrl-C           Stop an answer, or clear the line.
/set NAME VALUE  Change a setting, as in /set temperature 0.2 or /set system Be brief.
/set NAME        Return it to its default. /set alone shows the settings.
/save FILE       Write the conversation and its settings.
/load FILE       Go on with a saved conversation.
/reset           Forget the conversation.
/help            Show this.
/exit            End, as Ctrl-D does."""


class Session:
    def __init__(self, partner: Partner, asking: Asking) -> None:
        partner.check(asking)
        self._partner, self._asking = partner, asking
        self._flags = asking
        """What a loaded file's settings go on top of, so that none of the previous conversation's remain."""
        self._begin([], None)

    def _begin(self, messages: list[Message], file: Path | None) -> None:
        self._messages = messages
        self._dropped = 0
        """How many of the oldest messages the model no longer sees. `/save` still writes them."""
        self._file = file
        """The one file that `/save` may replace: that which holds this conversation."""

    def run(self, encoding: str | None) -> None:
        """Until the input ends."""
        notice("Ctrl-C stops an answer, /help lists the commands, and Ctrl-D ends it.", style="dim")
        for typed in read_messages(_COMMANDS, encoding):
            if typed == Command("/exit"):
                return
            try:
                if isinstance(typed, Command):
                    notice(self._obey(typed), style="dim")
                else:
                    self._exchange({"role": "user", "content": typed})
            except (InputError, GenerationError) as error:
                if self._partner.is_dead:
                    raise
                notice(f"Error: {error}", style="red")

    def _obey(self, command: Command) -> str:
        """Returns what the user is told."""
        match command:
            case Command("/help", ""):
                return _HELP
            case Command("/reset", ""):
                self._begin([], None)
                return "The conversation is forgotten."
            case Command("/set", words):
                self._adopt(changed(self._asking, read_change(words) if words else {}))
                return self._settings()
            case Command("/save" | "/load", ""):
                raise InputError(f"Name a file, as in {command.name} chat.json.")
            case Command("/save", name):
                self._save(_path(name))
                return f"Saved {len(self._messages)} messages in {self._file}."
            case Command("/load", name):
                settings, messages = saved.load(path := _path(name))
                self._adopt(changed(self._flags, settings))
                self._begin(messages, path)
                return f"Loaded {len(messages)} messages. {self._settings()}"
        raise InputError(f"{command.name} takes nothing after it. To send that as a message, put a space before it.")

    def _adopt(self, asking: Asking) -> None:
        self._partner.check(asking)
        self._asking = asking

    def _settings(self) -> str:
        given = [f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in settings_of(self._asking).items()]
        return f"Settings: {', '.join(given) or 'the defaults'}."

    def _save(self, path: Path) -> None:
        try:
            if path.exists() and path != self._file:
                raise InputError(f"{path} exists, and is not this conversation's file. Name another.")
            check_destination(path)
            self._file = path
            settings = settings_of(self._asking)
            settings.pop("system", None)
            saved.save(path, settings, [*self._asking.opening, *self._messages])
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None

    def _exchange(self, question: Message) -> None:
        """The conversation gains nothing, unless some of an answer has come."""
        answer = {"role": "assistant", "content": ""}
        try:
            self._make_room(question)
            self._partner.answer(self._asking, self._prompt(self._dropped, question), answer)
        except KeyboardInterrupt:
            notice("Stopped.", style="dim")
        if answer["content"] or len(answer) > 2:
            self._messages += [question, answer]

    def _prompt(self, start: int, question: Message) -> list[Message]:
        return [*self._asking.opening, *(self._messages[start:] if self._partner.remembers else ()), question]

    def _make_room(self, question: Message) -> None:
        """Drop the oldest turns if they leave the answer too little of the context."""

        def spare(start: int) -> float:
            return self._partner.spare_tokens(self._asking, self._prompt(start, question))

        end = len(self._messages)
        if self._dropped == end or (most := spare(end)) <= 0:  # A question that is too long by itself costs no turn.
            return
        if spare(self._dropped) >= min(most / 4, self._asking.sampling.get("max_tokens") or most):
            return
        # The whole prompt is read again after a drop, so half of the room is freed and that happens seldom.
        starts = [place for place in range(self._dropped + 1, end) if self._messages[place]["role"] == "user"]
        turns = bisect_left(starts, True, key=lambda start: spare(start) >= most / 2)
        self._dropped = [*starts, end][turns]
        oldest = f"{turns + 1} oldest turns" if turns else "oldest turn"
        notice(f"The context is full, so the model no longer sees the {oldest}. /save keeps all.", style="yellow")


def _path(typed: str) -> Path:
    """A terminal puts quotes around the name of a file that is dragged into it."""
    return Path(os.path.abspath(os.path.expanduser(typed.strip("'\""))))
