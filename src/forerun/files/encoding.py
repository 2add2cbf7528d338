"""Bytes to text, however the editor or the spreadsheet saved them."""

import codecs
import logging
import re

from forerun.errors import InputError

logger = logging.getLogger("forerun.files")

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1\x15": "a Parquet file. Convert it to JSON Lines",
}


def decode(data: bytes, name: str) -> str:
    """The text of the file `name`, with every line ending as a newline."""
    for magic, advice in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"{name} is {advice}.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not _is_western(data):
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            expected = encoding.removesuffix("-sig").upper()
            raise InputError(f"{name}, line {line}: This is not {expected} text. Save the file as UTF-8.") from None
        logger.warning("%s is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8.", name)
        text = data.decode("cp1252")
    text = re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: It holds a zero byte, so this is not text. Save the file as UTF-8.")
    # Files that were joined keep their marks, each at the start of a line.
    return re.sub("(?m)^\ufeff+", "", text)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    start = data[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 > min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _is_western(data: bytes) -> bool:
    """Whether this looks like Windows-1252: no UTF-8 anywhere, and accents too sparse for another script."""
    return data.decode("utf-8", "ignore").isascii() and not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)
