"""An answer as the Responses API gives it."""

import itertools
import time
import uuid

from forerun.chat.parts import CallStart, Reasoning
from forerun.server.blocks import Block, BlockAnswer
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.protocol import Json
from forerun.server.responses.custom_tools import input_in
from forerun.server.responses.request import Exchange
from forerun.server.responses.store import ResponseStore, item_id


class ResponseAnswer(BlockAnswer):
    """It is stored before its client learns that it is over, so the next request can go on from it at once."""

    def __init__(self, job: Job, model: str, exchange: Exchange, store: ResponseStore) -> None:
        super().__init__(job)
        self._exchange = exchange
        self._store = store
        self._id = f"resp_{uuid.uuid4().hex}"
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time()), "model": model}
        self._numbers = itertools.count()

    def keep_alive(self) -> bytes:
        """Codex's idle timer ignores comments, so an event goes with each."""
        return super().keep_alive() + self.spell(self._event("in_progress", response=self._response("in_progress")))

    def opening(self) -> list[Json]:
        return [self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")]

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> list[Json]:
        """Clients differ in which of the two events they look for."""
        if self._blocks:
            self._blocks[-1].is_cut = True
        told = error.body()["error"]
        cause = {"code": "server_error" if error.status_code >= 500 else "invalid_prompt", "message": told["message"]}
        return [
            told | {"type": "error", "sequence_number": next(self._numbers)},
            self._event("failed", response=self._response("failed") | {"error": cause}),
        ]

    def whole(self) -> Json:
        if self._last.finish_reason == "length":
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        if self._exchange.history is not None:
            self._store.put(response, self._exchange.history)
        return response

    def _response(self, status: str) -> Json:
        params = self._job.params
        return self._head | {
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self._blocks],
            "usage": None if status == "in_progress" else self._usage(),
            "temperature": params.temperature,
            "top_p": params.top_p,
            **self._exchange.echo,
        }

    def _usage(self) -> Json:
        read = len(self._job.prompts[0])
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": self._cached, "cache_write_tokens": 0},
            "output_tokens": self._written,
            "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens},
            "total_tokens": read + self._written,
        }

    def _begun(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if isinstance(block.first, CallStart):
            return [self._event("output_item.added", output_index=block.index, item=item)]
        return [
            self._event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self._event("content_part.added", **self._place(block), part=item["content"][0]),
        ]

    def _grown(self, block: Block, text: str) -> list[Json]:
        return [] if self._is_custom(block) else [self._text_event(block, "delta", delta=text)]

    def _ended(self, block: Block) -> list[Json]:
        item = self._item(block)
        if self._is_custom(block):  # Its input is known only once the arguments around it are whole.
            text = item["input"]
            events = [self._text_event(block, "delta", delta=text), self._text_event(block, "done", input=text)]
        elif isinstance(block.first, CallStart):
            events = [self._text_event(block, "done", arguments=block.text, name=item["name"])]
        else:
            events = [
                self._text_event(block, "done", text=block.text),
                self._event("content_part.done", **self._place(block), part=item["content"][0]),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        match block.first:
            case CallStart(name, identity):
                item |= {"call_id": identity, **self._exchange.functions.get(name, {"name": name})}
                if self._is_custom(block):
                    return item | {"type": "custom_tool_call", "input": input_in(block.text)}
                return item | {"type": "function_call", "arguments": block.text}
            case Reasoning():
                thoughts = {"type": "reasoning_text", "text": block.text}
                return item | {"type": "reasoning", "summary": [], "content": [thoughts]}
        text = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return item | {"type": "message", "role": "assistant", "content": [text]}

    def _is_custom(self, block: Block) -> bool:
        return isinstance(block.first, CallStart) and block.first.name in self._exchange.custom_tools

    def _item_id(self, block: Block) -> str:
        return item_id({CallStart: "fc", Reasoning: "rs"}.get(type(block.first), "msg"), self._id, block.index)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if isinstance(block.first, CallStart) else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str, **fields: str) -> Json:
        if isinstance(block.first, CallStart):
            kind = "custom_tool_call_input" if self._is_custom(block) else "function_call_arguments"
            return self._event(f"{kind}.{stage}", **self._place(block), **fields)
        if isinstance(block.first, Reasoning):
            return self._event(f"reasoning_text.{stage}", **self._place(block), **fields)
        return self._event(f"output_text.{stage}", **self._place(block), **fields, logprobs=[])

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
