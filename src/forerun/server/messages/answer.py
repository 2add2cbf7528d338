"""An answer as the Messages API gives it."""

import uuid

from forerun.chat.conversation import read_arguments
from forerun.chat.parts import CallStart, Reasoning, Text
from forerun.outputs import Update
from forerun.server.blocks import Block, BlockAnswer
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.messages.request import MessagesRequest
from forerun.server.messages.signatures import signature_for
from forerun.server.protocol import Json

_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}


class MessageAnswer(BlockAnswer):
    def __init__(self, job: Job, model: str, request: MessagesRequest) -> None:
        super().__init__(job)
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._omits_thoughts = request.omits_thoughts
        self._only_caches = request.max_tokens == 0

    def keep_alive(self) -> bytes:
        return self.spell({"type": "ping"})

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def chunks(self, index: int, update: Update) -> list[Json]:
        if self._only_caches:
            update = Update(index, finish_reason="length", num_cached_tokens=update.num_cached_tokens)
        return super().chunks(index, update)

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def whole(self) -> Json:
        content = [self._content(block) for block in self._blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def _begun(self, block: Block) -> list[Json]:
        content = self._content(block)
        unsigned = content | {"signature": ""} if "signature" in content else content
        return [{"type": "content_block_start", "index": block.index, "content_block": unsigned}]

    def _grown(self, block: Block, text: str) -> list[Json]:
        if self._omits_thoughts and isinstance(block.first, Reasoning):
            return []
        return [_delta(block, *_DELTAS[type(block.first)], text)]

    def _ended(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if isinstance(block.first, Reasoning):
            return [_delta(block, "signature_delta", "signature", self._content(block)["signature"]), stop]
        return [stop]

    def _content(self, block: Block) -> Json:
        match block.first:
            case CallStart(name, identity):
                arguments = read_arguments(block.text)  # A forced call may have been cut off.
                given = arguments if isinstance(arguments, dict) else {}
                return {"type": "tool_use", "id": identity, "name": name, "input": given}
            case Reasoning():
                shown, omitted = ("", block.text) if self._omits_thoughts else (block.text, "")
                return {"type": "thinking", "thinking": shown, "signature": signature_for(omitted)}
        return {"type": "text", "text": block.text}

    def _ending(self) -> Json:
        last, reason = self._last, None
        if last.finish_reason == "length":
            is_at_limit = self._only_caches or self._written == self._job.params.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif isinstance(last.stop_reason, str):
            reason = "stop_sequence"
        elif last.finish_reason is not None:
            has_calls = any(isinstance(each.first, CallStart) for each in self._blocks)
            reason = "tool_use" if has_calls and not self._reader.has_broken_call else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        """The input is the sum of its three counts."""
        return {
            "input_tokens": len(self._job.prompts[0]) - self._cached,
            "cache_read_input_tokens": self._cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._written,
            "output_tokens_details": {"thinking_tokens": self._reader.reasoning_tokens},
        }


def _delta(block: Block, kind: str, name: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}
