"""A file's text to entries with named fields, whatever its format."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.errors import InputError
from forerun.files.encoding import decode

if TYPE_CHECKING:
    from _csv import Reader

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1\x15": "a Parquet file. Convert it to JSON Lines",
}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""For a lone column, whose commas are content: a spreadsheet that separates by semicolons does not quote them."""
_FENCED = re.compile(r"```(?:csv|tsv|jsonl?)?\n((?:(?!\n```).)*)\n```\s*", re.DOTALL)
_HEADER_WITHIN = 20
"""How many lines of titles and notes may stand above a header."""
_LONGEST_HEADER = 100_000  # characters, which is within the csv module's own limit for a cell
_HEADING_WORDS = 4
_SENTENCE = re.compile(r"[:.?!](_\D|$)")
"""Punctuation that a heading does not have, in a name as `field_name` spells it. pandas writes "Unnamed: 0"."""
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    fields: dict[str, Any]
    """By name in lower case, with underscores. Empty cells and nulls are left out."""
    written: dict[str, Any]
    """By its heading or key as the file has it, with the empty ones."""
    delimiter: str | None = None

    @property
    def typed(self) -> bool:
        """False for a table's cells, which are all strings."""
        return self.delimiter is None


class _BrokenError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    for signature, advice in _OTHER_FORMATS.items():
        if data.startswith(signature):
            raise InputError(f"{path} is {advice}.")
    return decode(data, str(path), encoding)


def read_entries(
    path: Path, keys: tuple[str, ...], columns: Collection[str], encoding: str | None, all_keys: bool = False
) -> list[Entry]:
    """Read text, JSON Lines, JSON or CSV. A broken file raises `InputError` with its name, the line and the cause.

    `keys` are the fields that carry an entry's content. A table's header is the line that has one of them, and a line
    of text or a bare JSON string is the first of them. `columns` are all the fields that have a meaning.
    With `all_keys` the user has named them, so the file is no plain text, and its header has every one.
    """
    text = read_text(path, encoding)
    if fenced := _FENCED.fullmatch(text):  # as it was copied from a chat
        text = "\n" + fenced[1]
    suffix = path.suffix.lower()
    try:
        if not text.strip():
            return []
        if suffix in (".jsonl", ".ndjson", ".json") or _opens_as_json(text):
            return list(_json_entries(text, keys))
        is_table = all_keys or suffix in (".csv", ".tsv")
        header = _find_header(text, keys, _HEADER_WITHIN if is_table else 1, all_keys)
        if header is not None and (is_table or _heads_a_table(header, text, columns)):
            return list(_table_entries(text, header))
        if all_keys:
            first_line = text.strip().partition("\n")[0][:200]
            wanted = " and ".join(dict.fromkeys(keys))
            raise _BrokenError(1, f"No line has the headings {wanted}. The file begins with {first_line!r}.")
        if is_table:
            raise _BrokenError(
                1,
                f"No column is headed {' or '.join(keys)}. Add that header, name a job's --prompt-column, "
                "or give the file a name that ends in .txt to read each line whole.",
            )
        lines = enumerate(text.split("\n"), 1)
        return [_lone(number, keys[0], line.strip()) for number, line in lines if line.strip()]
    except _BrokenError as error:
        raise InputError(f"{path}, {error}") from None


def _lone(line: int, key: str, text: str) -> Entry:
    return Entry(line, {key: text}, {key: text})


def field_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _fields(line: int, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for heading, value in pairs:
        if value is None:
            continue
        if field_name(heading) in fields and fields[field_name(heading)] != value:
            raise _BrokenError(line, f"{field_name(heading)} is given twice. Keep one of them.")
        fields[field_name(heading)] = value
    return fields


def _opens_as_json(text: str) -> bool:
    """Whether it opens with an object, whole or broken, that is not the start of a sentence about that object."""
    if not re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return False
    first_line = text.lstrip().partition("\n")[0]
    try:
        _, end = json.JSONDecoder().raw_decode(first_line)
    except (RecursionError, ValueError):
        return True
    return not re.match(r'[^{\["\w]*\w', first_line[end:])


def _json_entries(text: str, keys: tuple[str, ...]) -> Iterator[Entry]:
    values = list(_json_values(text))
    if len(values) == 1 and isinstance(wrapper := values[0][1], dict) and not set(map(field_name, wrapper)) & set(keys):
        lists = [value for value in wrapper.values() if isinstance(value, list)]
        if len(lists) == 1:  # As in {"prompts": [...]}.
            values = [(values[0][0], value) for value in lists[0]]
    for line, value in values:
        if isinstance(value, str):
            yield _lone(line, keys[0], value)
        elif isinstance(value, dict):
            yield Entry(line, _fields(line, value.items()), value)
        else:
            raise _BrokenError(line, f'Each row must be an object such as {{"{keys[0]}": "..."}}, or a string.')


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value and its line, from one array or from values in a row. Users give both kinds of file either name."""
    decoder = json.JSONDecoder()
    line, position = 1, 0

    def advance(to: int) -> str:
        """Move to the first character from `to` on that is not a space, and return it."""
        nonlocal line, position
        space = _SPACE.match(text, to)
        assert space is not None
        line += text.count("\n", position, space.end())
        position = space.end()
        return text[position : position + 1]

    in_array = advance(0) == "["
    ahead = advance(position + in_array)
    while ahead and not (in_array and ahead == "]"):
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A row that was cut short is only found out where the next one starts.
            cut_short = not in_array and error.lineno > line and error.colno == 1
            where = line if cut_short else error.lineno
            cause = "the row ends too soon" if cut_short else f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise _BrokenError(where, f"This is not valid JSON ({cause}). Mend or remove it.") from None
        except (RecursionError, ValueError):
            raise _BrokenError(line, "This JSON is nested too deeply or holds too long a number.") from None
        yield line, value
        ahead = advance(end)
        if ahead == ",":
            ahead = advance(position + 1)
    if in_array and not ahead:
        raise _BrokenError(line, "The file ends before its list is closed with ]. Was it cut short?")
    if in_array and advance(position + 1):
        raise _BrokenError(line, "More follows the list. Keep one list, or one object on each line.")


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def _find_header(text: str, keys: Collection[str], within: int, all_keys: bool) -> _Header | None:
    blank = text.count("\n", 0, len(text) - len(text.lstrip()))
    for number, line in enumerate(text.split("\n", blank + within)[blank : blank + within], blank + 1):
        for delimiter in _DELIMITERS:
            # A heading that the user names may be a survey's question, with a delimiter inside its quotes.
            quoted = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
            names = [
                field_name(cell.strip().strip('"')) for cell in (next(quoted) if all_keys else line.split(delimiter))
            ]
            if (all if all_keys else any)(key in names for key in keys):
                return _Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, names)
    return None


def _heads_a_table(header: _Header, text: str, columns: Collection[str]) -> bool:
    """In a file that its name does not call a table, the line may be a prompt that lists words. Two signs decide."""
    if len(header.names) == 1:
        return False
    all_are_names = not any(name.count("_") >= _HEADING_WORDS or _SENTENCE.search(name) for name in header.names)
    several_are_known = len(set(header.names) & set(columns)) > 1
    if all_are_names == several_are_known:
        return all_are_names
    try:
        widths = [len(cells) for cells in _reader(text, header) if any(map(str.strip, cells))]
    except csv.Error:
        return False
    return len(widths) > 1 and len(set(widths)) == 1


def _reader(text: str, header: _Header) -> "Reader":
    """Of the header and the rows below it."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = io.StringIO(text).readlines()[header.line - 1 :]
    # Only a file whose header has spaces after its delimiters was typed with them; in others they are content.
    spaced = f"{header.delimiter} " in lines[0]
    return csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)


def _table_entries(text: str, header: _Header) -> Iterator[Entry]:
    reader = _reader(text, header)
    line = header.line
    try:
        headings = next(reader)
        names = [field_name(heading) for heading in headings]
        line = header.line + reader.line_num
        for cells in reader:
            filled = {column: cell for column, cell in enumerate(cells) if cell.strip()}
            if filled and max(filled) >= len(names):
                raise _BrokenError(
                    line,
                    f"The row has {max(filled) + 1} cells, but the header has {len(names)}. "
                    f"Put double quotes around a cell that holds {header.delimiter!r}.",
                )
            if filled and [field_name(cell) for cell in cells] != names:
                pairs = ((names[column] or f"column {column + 1}", cell) for column, cell in filled.items())
                written = {heading.strip(): "" for heading in headings if heading.strip()}
                written |= {headings[at].strip() or f"column {at + 1}": cell for at, cell in filled.items()}
                yield Entry(line, _fields(line, pairs), written, header.delimiter)
            line = header.line + reader.line_num
    except csv.Error as error:
        raise _BrokenError(
            line, f"A quoted cell is broken ({error}). Close it with a double quote, and double those inside it."
        ) from None
