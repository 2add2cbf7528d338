"""How answers are spelled as bytes."""

from typing import Any

import pydantic_core
from starlette.responses import JSONResponse

END_OF_EVENTS = b"data: [DONE]\n\n"


def event(content: Any) -> bytes:
    """One server-sent event."""
    return b"data: " + encoded(content) + b"\n\n"


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        choices = content.get("choices", ()) if isinstance(content, dict) else ()
        if len(choices) < 2:
            return encoded(content)
        # No other thread runs during a call of the encoder, and each choice may repeat the scores of a long prompt.
        before, _, after = encoded(content | {"choices": []}).partition(b'"choices":[]')
        return b"".join((before, b'"choices":[', b",".join([encoded(choice) for choice in choices]), b"]", after))


def encoded(content: Any) -> bytes:
    # ASCII only: some clients also split an event stream at U+2028 and U+0085.
    return pydantic_core.to_json(content, ensure_ascii=True, inf_nan_mode="null")
