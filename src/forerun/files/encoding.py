"""Bytes to text, however the editor or the spreadsheet saved them."""

import logging
import math
import re

from charset_normalizer import CharsetMatch, from_bytes

from forerun.errors import InputError

logger = logging.getLogger("forerun.files")

_UTF_8 = ["ascii", "utf_8"]
_UNICODE = [*_UTF_8, "utf_16", "utf_32"]
_UNMARKED = ["utf_16_le", "utf_16_be"]
"""Only for bytes with a zero among them. Without one, even `1+1=` can be read as Chinese in UTF-16."""
_WESTERN = "cp1252"
_RIVALS = ["iso8859_5", "iso8859_14", "ptcp154", "gb2312", "shift_jis"]
"""Nearly any bytes are valid Windows-1252, so a file is refused if it looks more like text in one of these.

The first three have letters where another script, or UTF-8 with a stray byte, leaves symbols inside Western words.
None is ever used, since a detector cannot tell one Cyrillic or Chinese code page from the next in a few words.
A Central European one among them would win over Portuguese.
"""
_MOST_WESTERN_MESS = 0.2
_MESS_OF_WIDE_TEXT = 2
"""UTF-16 that is read as UTF-8 has twice this much, since every other character is unprintable."""
_LEAST_BYTES = 256
"""The detector finds no fault with a text of ten words, so it is shown a shorter file several times over."""
_CHUNK_BYTES, _MOST_CHUNKS = 4096, 2048
"""The detector judges all of a file up to 8 MiB. In a longer chunk, one garbled word would count for nothing."""
_WAY_OUT = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252, cp1251 or shift_jis."


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text of the file `name`, with every line ending as a newline. An `encoding` of None is detected."""
    text = _detected(data, name) if encoding is None else _as_named(data, name, encoding)
    if "\0" in text:
        raise _refusal(name, text.partition("\0")[0], "It holds a zero byte, which no text does")
    text = re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")
    # Files that were joined keep their marks, each at the start of a line.
    return re.sub("(?m)^\ufeff+", "", text)


def _detected(data: bytes, name: str) -> str:
    has_zero, chunks = b"\0" in data, min(len(data) // _CHUNK_BYTES + 1, _MOST_CHUNKS)
    sample = data if has_zero else (data + b"\n\n") * (_LEAST_BYTES // (len(data) + 2)) + data
    readings = from_bytes(
        sample,
        cp_isolation=[*_UNICODE, _WESTERN, *_RIVALS, *(_UNMARKED if has_zero else ())],
        steps=chunks,
        chunk_size=min(max(len(sample) - 1, 1) // chunks, _CHUNK_BYTES),  # if they covered it, it would make them one
        threshold=math.inf,  # or it rules out UTF-8, and even a byte-order mark, for a text of odd characters
        language_threshold=math.inf,  # or it skips the rivals once it has recognized a language
        preemptive_behaviour=False,
    )
    possible = (each for each in readings if each.bom or not has_zero or each.chaos < _MESS_OF_WIDE_TEXT)
    best = min(possible, key=_rank, default=None)
    if best is not None and best.encoding in _UNICODE + _UNMARKED:
        return _as_named(data, name, best.encoding)
    if best is None or not _is_western(best) or best.chaos > _MOST_WESTERN_MESS:
        raise _refusal(name, data.decode(errors="replace").partition("\ufffd")[0], "This is not UTF-8 text")
    text = data.decode(_WESTERN)
    if example := re.search(r"\w{0,20}[^\0-\x7f]\S{0,20}", text):
        logger.warning("%s is read as Windows-1252: %r. If that is wrong, give --encoding.", name, example[0])
    return text


def _rank(reading: CharsetMatch) -> tuple[bool, float, float, bool]:
    """The detector's own order takes a small difference in mess for none, and one row of many makes a small one."""
    return reading.encoding not in _UTF_8, reading.chaos, -reading.multi_byte_usage, not _is_western(reading)


def _is_western(reading: CharsetMatch) -> bool:
    return _WESTERN in reading.could_be_from_charset


def _as_named(data: bytes, name: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _refusal(name, data[: error.start].decode(encoding, "ignore"), f"This is not {encoding} text") from None


def _refusal(name: str, before_the_fault: str, fault: str) -> InputError:
    line = before_the_fault.count("\n") + 1
    return InputError(f"{name}, line {line}: {fault}. {_WAY_OUT}")
