"""The rows of a prompt file: what to ask, and with which settings."""

import contextlib
import dataclasses
import difflib
import json
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.compat.rows import CHAT_OPTIONS, FOREIGN_SETTINGS, chat_options, in_our_terms
from forerun.config import SamplingParams
from forerun.config.validation import documented
from forerun.errors import InputError
from forerun.files.tables import Entry, field_name, read_entries

logger = logging.getLogger("forerun.files")

_CONTENT = ("prompt", "messages")
_SETTINGS = (
    *documented(SamplingParams),
    *FOREIGN_SETTINGS,
)
_COLUMNS = (*_CONTENT, "id", "task", "system", *_SETTINGS)
_ASKED = frozenset(_COLUMNS) - {"task"}
NOTES = ("source", "note", "comment", "metadata")
"""Fields that are for people, and so are skipped without a warning."""
_STOPS = ("stop", "stop_sequences")
_PATTERNS = ("regex", "guided_regex", "grammar", "guided_grammar", "ebnf")
_TEXT = ("prompt", "id", "task", "system", "prediction", *_STOPS, *_PATTERNS)
_NO_CONSTRAINT = {"json_schema": None, "structured_outputs": None}


@dataclass(frozen=True, slots=True)
class Row:
    """One request of a file. Its values are as the user wrote them; `conversation` and `params` check them."""

    line: int
    id: str | int
    """Its own, or else its number among the rows, from 1."""
    task: str | None
    request: dict[str, Any]
    """Whichever it gave of `prompt`, `messages`, `system` and the sampling settings, ours or another API's."""
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Its fields that are only carried through to the result, as they were written."""

    def conversation(self, system: str | None = None) -> list[dict[str, Any]]:
        """The row as chat messages. `system` opens them unless the row has a system message of its own."""
        prompt, messages = self.request.get("prompt"), self.request.get("messages")
        system = self.request.get("system", system)
        if prompt is not None and messages is not None:
            raise InputError("The row has both a prompt and messages. Keep one of them.")
        if messages is None:
            if not isinstance(prompt, str | None):
                raise InputError("The prompt must be text. Put it in double quotes.")
            if not prompt:
                raise InputError("The row has no prompt and no messages. Give it one of them, or remove it.")
            messages = [{"role": "user", "content": prompt}]
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        if not isinstance(system, str | None):
            raise InputError("system must be text. Put it in double quotes.")
        if messages[0]["role"] == "system" and "system" in self.request:
            raise InputError("The row has both system and a system message. Keep one of them.")
        if system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]

    def params(self, defaults: SamplingParams) -> SamplingParams:
        """`defaults`, with the row's own settings in their place."""
        return dataclasses.replace(defaults, **self._sampling())

    def sampling_and_options(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its arguments of `SamplingParams`, and those of `LLM.chat` for tools and thoughts, which `params` refuses."""
        return self._sampling(without=CHAT_OPTIONS), chat_options(self.request)

    def _sampling(self, without: Collection[str] = ()) -> dict[str, Any]:
        names = (name for name in self.request if name in _SETTINGS and name not in without)
        own = in_our_terms({name: self.request[name] for name in names})
        return _NO_CONSTRAINT | own if own.keys() & _NO_CONSTRAINT else own


def read_prompts(path: Path, encoding: str | None = None) -> list[Row]:
    """Every row of a file. A file that is broken as a whole raises `InputError`; one bad row does not."""
    return rows_of(path, read_prompt_entries(path, encoding))


def read_prompt_entries(path: Path, encoding: str | None) -> list[Entry]:
    entries = read_entries(path, _CONTENT, _COLUMNS + NOTES, encoding)
    if not entries:
        raise InputError(f"{path} holds no prompts. Write one on each line.")
    return entries


def rows_of(
    path: Path, entries: Sequence[Entry], copies_others: bool = False, data_columns: Collection[str] = ()
) -> list[Row]:
    """One for each entry. `copies_others` says that the caller's results will have the rows' `columns`.

    The fields in `data_columns` join those, whatever their names mean otherwise.
    """
    data = set(map(field_name, data_columns))
    if missing := data - {field_name(heading) for entry in entries for heading in entry.written}:
        raise InputError(f"--data-column names {min(missing)}, but {path} has no such column.")
    if data:
        entries = [_without(entry, data) for entry in entries]
    found = list(dict.fromkeys(name for entry in entries for name in entry.fields))
    if not any(name in found for name in _CONTENT):
        raise InputError(
            f"{path}, line {entries[0].line}: No row has a prompt or messages, only {', '.join(found) or 'nothing'}. "
            "Name the field that holds the text prompt" + (", or give --prompt-column." if copies_others else ".")
        )
    for name in found:
        if name not in _COLUMNS + NOTES:
            likely = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, _COLUMNS, 1, 0.7))
            copied = ", only copied to the output" if copies_others else ""
            logger.warning("%s: The field %s is not used%s.%s", path, name, copied, likely)
    rows: dict[str, Row] = {}
    for number, entry in enumerate(entries, 1):
        row = row_of(path, number, entry, data)
        if (first := rows.setdefault(str(row.id), row)) is not row:
            raise InputError(
                f"{path}, line {row.line}: The id {row.id!r} is also that of line {first.line}. Give each row its own"
                + ("." if all("id" in each.fields for each in entries) else "; a row without one goes by its number.")
            )
    return list(rows.values())


def tell_of_settings(path: Path, rows: Sequence[Row], entries: Sequence[Entry]) -> None:
    """Name the fields that were read as settings, since a table's column may have such a name by chance."""
    if names := list(dict.fromkeys(name for row in rows for name in row.request if name not in _CONTENT)):
        logger.log(
            logging.INFO if entries[0].typed else logging.WARNING,
            "%s: Read as settings of their rows: %s. If one is only data, add --data-column NAME.",
            *(path, ", ".join(names)),
        )


def _without(entry: Entry, names: Collection[str]) -> Entry:
    return dataclasses.replace(entry, fields={name: value for name, value in entry.fields.items() if name not in names})


def row_of(path: Path, number: int, entry: Entry, data: Collection[str] = ()) -> Row:
    fields = {name: value for name, value in entry.fields.items() if name in _COLUMNS}
    fields = {name: _value(name, value if entry.typed else _cell(name, value)) for name, value in fields.items()}
    identity, task = fields.pop("id", number), fields.pop("task", None)
    if isinstance(identity, bool) or not isinstance(identity, str | int):
        raise InputError(f"{path}, line {entry.line}: An id must be text or a whole number, not {identity!r}.")
    asked = _ASKED.difference(data)
    columns = {heading: value for heading, value in entry.written.items() if field_name(heading) not in asked}
    return Row(entry.line, identity, None if task is None else str(task), fields, columns)


def _cell(name: str, cell: str) -> Any:
    """A table's cell without its padding. In `stop`, spaces count, and a list is written as in JSON."""
    if name not in _STOPS:
        return cell.strip()
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(stops := json.loads(cell), list) and stops and all(isinstance(stop, str) for stop in stops):
            return stops
    return cell


def _value(name: str, value: Any) -> Any:
    """What a value stands for, if it was saved as text or as 8.0. One that makes no sense is left for the checks."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if name in _TEXT or not isinstance(value, str):
        return value
    word = value.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    # A decimal comma, as spreadsheets write in much of the world. 1,000 and 1.000 could be either one or a thousand.
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", word) and ("," in word or name.endswith(("_tokens", "_predict"))):
        return word
    if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", word) and name != "stop_token_ids":
        with contextlib.suppress(ValueError):
            return int(word)
        return _value(name, float(word.replace(",", ".")))
    try:
        return json.loads(word)
    except (ValueError, RecursionError):
        return value


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str) and len(message) > 1
