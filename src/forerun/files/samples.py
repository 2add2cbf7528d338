"""The rows of a training file: prompts, chat logs and plain texts."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import InputError
from forerun.files.prompts import NOTES, row_of
from forerun.files.tables import read_entries

logger = logging.getLogger("forerun.files")

_CONTENT = ("prompt", "messages", "text")
_COLUMNS = (*_CONTENT, "system", "id", "task", *NOTES)


class Sample(NamedTuple):
    where: str
    """The file and the line, for messages."""
    content: str | list[dict[str, Any]]
    """A plain text, or a conversation."""


def read_samples(path: Path, encoding: str | None = None) -> list[Sample]:
    """Every row of a file. Any broken row raises `InputError`, since training on the others would hide it."""
    entries = read_entries(path, _CONTENT, _COLUMNS, encoding)
    if not entries:
        raise InputError(f"{path} holds nothing to train on. Write a prompt on each line.")
    samples = []
    for number, entry in enumerate(entries, 1):
        where = f"{path}, line {entry.line}"
        given = [name for name in _CONTENT if name in entry.fields]
        if len(given) != 1:
            found = " and ".join(given or entry.fields) or "nothing"
            raise InputError(f"{where}: A row needs exactly one of prompt, messages and text, but has {found}.")
        if given == ["text"]:
            text = entry.fields["text"]
            if not isinstance(text, str) or not text.strip():
                raise InputError(f"{where}: text must hold some words, in double quotes.")
            if "system" in entry.fields:
                raise InputError(f"{where}: A text is read without the chat template, so it has no system. Remove it.")
            samples.append(Sample(where, text if entry.typed else text.strip()))
            continue
        row = row_of(path, number, entry)
        try:
            samples.append(Sample(where, row.conversation()))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    for name in dict.fromkeys(name for entry in entries for name in entry.fields):
        if name not in _COLUMNS:
            logger.warning("%s: The field %s is not used in training.", path, name)
    return samples
