"""The parts of a message that are not plain text: a text file is read, and anything else is refused or noted."""

import base64
import json
from typing import Any

FILE_PARTS = ("file", "input_file")
"""The types of a file's part in Chat Completions and in Responses."""


def text_of_file(file: Any) -> str | None:
    """The name and the text of an OpenAI file part, or None if its `file_data` holds no Unicode text.

    `file_data` is Base64, alone or in a data URL. Clients' media types are unreliable, so the bytes decide.
    """
    match file:
        case {"file_data": str(encoded)}:
            try:
                data = base64.b64decode("".join(encoded.rpartition(";base64,")[2].split()), validate=True)
                text = data.decode(json.detect_encoding(data))
            except ValueError:
                return None
            if "\0" not in text and not text.startswith("%PDF-"):
                return f"{name}\n{text}" if (name := file.get("filename")) else text
    return None


def left_out(kind: str) -> str:
    """What the model reads in place of a part of a tool's result that is not text.

    An agent cannot take such a result out of its history, so a refusal would end its conversation for good.
    """
    return f"[A part of the type {kind[:40]} was left out, since this model reads only text.]"


def not_text(kind: Any) -> str:
    """The end of the sentence that refuses such a part anywhere else."""
    way_out = "A file must be Unicode text, sent in file_data." if kind in FILE_PARTS else "Remove it."
    return f"the type {str(kind)[:60]!r}, but Forerun reads only text. {way_out}"
