"""How answers are spelled as bytes."""

import json
from typing import Any

from starlette.responses import JSONResponse

END_OF_EVENTS = b"data: [DONE]\n\n"


def event(content: Any) -> bytes:
    """One server-sent event."""
    return b"data: " + _encode(content) + b"\n\n"


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content)


def _encode(content: Any) -> bytes:
    # ASCII only: some clients also split an event stream at U+2028 and U+0085.
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()
