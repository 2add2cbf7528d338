"""The requests of a file in OpenAI's Batch format."""

from collections.abc import Sequence
from pathlib import Path

from forerun.errors import InputError, shown
from forerun.files.prompts import Row
from forerun.files.tables import Entry

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


def is_batch(entries: Sequence[Entry]) -> bool:
    """A file that has prompts is not one, whatever its other fields are called."""
    if any("prompt" in entry.fields or "messages" in entry.fields for entry in entries):
        return False
    return any(isinstance(entry.fields.get("body"), dict) for entry in entries)


def requests_of(path: Path, entries: Sequence[Entry]) -> list[Row]:
    """Each as a row whose request has a `url` and a `body`. As at OpenAI, one malformed line refuses the file."""
    rows: dict[str, Row] = {}
    for entry in entries:
        try:
            row = _row(entry)
            if (first := rows.setdefault(str(row.id), row)) is not row:
                raise InputError(f"The custom_id {shown(row.id)} is also that of line {first.line}. Change one.")
        except InputError as error:
            raise InputError(f"{path}, line {entry.line}: {error}") from None
    return list(rows.values())


def _row(entry: Entry) -> Row:
    identity, method, url, body = map(entry.fields.get, ("custom_id", "method", "url", "body"))
    if type(identity) not in (str, int) or identity == "":
        raise InputError('A request of a batch needs a custom_id, such as "request-1".')
    if str(method or "POST").upper() != "POST":
        raise InputError(f'method must be "POST", not {shown(method)}.')
    route = "/v1/" + str(url).strip("/").removeprefix("v1/")  # Azure's files leave the version out
    if route not in _ROUTES:
        raise InputError(f"url must be one of {', '.join(_ROUTES)}, not {shown(url)}.")
    if not isinstance(body, dict):
        raise InputError(f"body must be the request as an object, not {shown(body)}.")
    assert isinstance(identity, str | int)
    return Row(entry.line, identity, None, {"url": route, "body": body})
