"""Bytes to text, however the editor or the spreadsheet saved them."""

import logging
import re

import chardet

from forerun.errors import InputError

logger = logging.getLogger("forerun.files")

# Given more code pages to choose from, chardet takes short Western texts for Polish or Russian ones.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Nearly any bytes are valid Windows-1252. These are another script, a character of UTF-8, or undefined in it.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]")
# Refused by their signatures, since chardet can take a short archive for UTF-16.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1\x15": "a Parquet file. Convert it to JSON Lines",
}


def decode(data: bytes, name: str) -> str:
    """The text of the file `name`, with every line ending as a newline."""
    for signature, advice in _NOT_TEXT.items():
        if data.startswith(signature):
            raise InputError(f"{name} is {advice}.")
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"]
    # chardet names none for text with control characters, such as a log. UTF-8 reads a file rightly or names the line.
    if encoding is None or (encoding == "cp1252" and _NOT_WESTERN.search(data)):
        encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, "replace")
        raise _refusal(name, before, f"This is not {encoding.removesuffix('-sig').upper()} text") from None
    if "\0" in text:
        raise _refusal(name, text[: text.index("\0")], "It holds a zero byte, so this is not text")
    if encoding == "cp1252" and (example := re.search(r"\w{0,20}[^\0-\x7f]\S{0,20}", text)):
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252: %r. If that is wrong, save it as UTF-8.", name, example[0]
        )
    text = re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")
    # Files that were joined keep their marks, each at the start of a line.
    return re.sub("(?m)^\ufeff+", "", text)


def _refusal(name: str, before_the_fault: str, fault: str) -> InputError:
    line = before_the_fault.count("\n") + 1
    return InputError(f"{name}, line {line}: {fault}. Save the file as UTF-8.")
