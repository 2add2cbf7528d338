"""Bytes to text, however the editor or the spreadsheet saved them."""

import logging
import re

from charset_normalizer import from_bytes

from forerun.errors import InputError

logger = logging.getLogger("forerun.files")

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
"""Given more code pages to choose from, a detector takes short Western texts for Polish or Russian ones."""
_UNMARKED = ["utf_16_le", "utf_16_be"]
_LEAST_UNMARKED_BYTES = 32
"""Fewer bytes, such as `1+1=`, can also be read as Chinese in UTF-16 without a byte-order mark."""
_MOST_MESS = 0.01
"""Nearly any bytes are valid Windows-1252, and only their mess tells damaged UTF-8 or another script from it."""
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
    among = _ENCODINGS if len(data) < _LEAST_UNMARKED_BYTES else _ENCODINGS + _UNMARKED
    found = from_bytes(data, cp_isolation=among, threshold=_MOST_MESS, preemptive_behaviour=False).best()
    if found is None:
        raise _refusal(name, data.decode(errors="replace").partition("\ufffd")[0], "This is not UTF-8 text")
    if found.encoding == "cp1252" and (example := re.search(r"\w{0,20}[^\0-\x7f]\S{0,20}", str(found))):
        logger.warning("%s is read as Windows-1252: %r. If that is wrong, give --encoding.", name, example[0])
    return str(found)


def _as_named(data: bytes, name: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _refusal(name, data[: error.start].decode(encoding, "ignore"), f"This is not {encoding} text") from None


def _refusal(name: str, before_the_fault: str, fault: str) -> InputError:
    line = before_the_fault.count("\n") + 1
    return InputError(f"{name}, line {line}: {fault}. {_WAY_OUT}")
