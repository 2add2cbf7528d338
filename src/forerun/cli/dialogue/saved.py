"""The file of `/save` and `/load`: a conversation in OpenAI's format, with its settings."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from forerun.config.validation import fault_in
from forerun.errors import InputError
from forerun.files.atomic import write_atomically
from forerun.files.tables import read_text

_MOST_BYTES = 64 << 20


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", str_min_length=0)  # The bound makes pydantic refuse lone surrogates.

    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(lambda role: str(role).lower())]
    content: str
    reasoning_content: str | None = None


class _File(BaseModel):
    version: Literal[1] = 1
    settings: dict[str, Any] = {}
    messages: list[_Message]


def save(path: Path, settings: dict[str, Any], messages: list[dict[str, Any]]) -> None:
    """A new file is readable by its owner alone."""
    text = json.dumps({"version": 1, "settings": settings, "messages": messages}, indent=2, ensure_ascii=False)
    path.touch(mode=0o600)
    write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))


def load(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The settings and the messages. A bare list of messages will do, and a first system message becomes a setting."""
    if os.path.exists(path) and (not path.is_file() or path.stat().st_size > _MOST_BYTES):  # such as a model
        raise InputError(f"{path} is not a saved conversation, which is a file of up to {_MOST_BYTES:,} bytes.")
    text = read_text(path)
    try:
        given = json.loads(text)
        file = _File.model_validate(given if isinstance(given, dict) else {"messages": given})
    except ValidationError as error:
        raise InputError("{} is not a saved conversation. {}: {}.".format(path, *fault_in(error, ""))) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    messages = [message.model_dump(exclude_none=True) for message in file.messages]
    if messages and messages[0]["role"] == "system":
        return file.settings | {"system": messages[0]["content"]}, messages[1:]
    return file.settings, messages
