"""Prompts that are made from the columns of any table. Here every column is data, and none is a setting."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from forerun.errors import InputError, shown
from forerun.files.prompts import Row
from forerun.files.tables import Entry, field_name, read_entries

logger = logging.getLogger("forerun.files")

_BRACES = re.compile(r'(\{\{|\}\}|\{[^{}"\n]+\}|[{}])')


@dataclass(frozen=True)
class PromptTemplate:
    texts: tuple[str, ...]
    """What stands before each column, and after the last."""
    columns: tuple[str, ...]

    @classmethod
    def of_column(cls, heading: str) -> Self:
        if not heading.strip():
            raise InputError("--prompt-column is empty. Give the heading of the column that holds the prompts.")
        return cls(("", ""), (field_name(heading),))

    @classmethod
    def parse(cls, source: str) -> Self:
        """`{heading}` stands for a cell, and a doubled brace for itself. Nothing in it or in a cell is evaluated."""
        texts, columns = [""], []
        for place, piece in enumerate(_BRACES.split(source)):
            if place % 2 == 0:
                texts[-1] += piece
            elif piece in ("{{", "}}"):
                texts[-1] += piece[0]
            elif piece[1:-1].strip():
                columns.append(field_name(piece[1:-1]))
                texts.append("")
            else:
                raise InputError("--prompt-template has a brace that encloses no heading. For a brace, write it twice.")
        if not columns:
            raise InputError("--prompt-template names no column. Put a heading in braces, as in 'Translate: {text}'.")
        return cls(tuple(texts), tuple(columns))

    def read_entries(self, path: Path, encoding: str | None = None) -> list[Entry]:
        entries = read_entries(path, self.columns, self.columns, encoding, all_keys=True)
        if not entries:
            raise InputError(f"{path} holds no rows.")
        headings = list(dict.fromkeys(heading for entry in entries for heading in entry.written))
        if missing := [name for name in self.columns if name not in map(field_name, headings)]:
            raise InputError(f"{path} has no column {missing[0]}, only {', '.join(map(shown, headings[:30]))}.")
        for name in dict.fromkeys(self.columns):
            if lines := [entry.line for entry in entries if entry.fields.get(name, "") == ""]:
                logger.warning("%s: %s is empty in %d of the rows, first in line %d.", path, name, len(lines), lines[0])
        return entries

    def rows_of(self, entries: Sequence[Entry]) -> list[Row]:
        """They go by the column `id` if that tells them all apart, and else by their numbers."""
        ids: list[Any] = [entry.fields.get("id") for entry in entries]
        if not all(type(each) in (str, int) for each in ids) or len(set(map(str, ids))) < len(ids):
            ids = list(range(1, len(entries) + 1))
        return [
            Row(entry.line, identity, None, {"prompt": self._filled(entry)}, entry.written)
            for identity, entry in zip(ids, entries, strict=True)
        ]

    def _filled(self, entry: Entry) -> str:
        """Empty if all its cells are, so that the row fails rather than ask about nothing."""
        values = [entry.fields.get(name, "") for name in self.columns]
        cells = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values]
        cells = cells if entry.typed else [cell.strip() for cell in cells]
        if not any(cells):
            return ""
        return "".join(text + cell for text, cell in zip(self.texts, [*cells, ""], strict=True))
