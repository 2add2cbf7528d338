"""The engine's updates as OpenAI's objects. A whole answer is its chunks added up."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from forerun.chat.attribution import Attribution
from forerun.chat.parts import Arguments, CallStart, Reasoning, Text
from forerun.outputs import Logprob, PositionLogprobs, Update
from forerun.server.completions import ChatCompletionRequest, ChoicesRequest
from forerun.server.errors import ApiError
from forerun.server.job import Job
from forerun.server.protocol import Json
from forerun.server.wire import END_OF_EVENTS, event
from forerun.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_REASONING_FIELDS = ("reasoning", "reasoning_content")  # vLLM's name, and the one that it had and DeepSeek has


class Answer(ABC):
    """Give it every update, through `chunks` for a stream or through `gather` for a `whole` answer."""

    END_OF_STREAM: ClassVar[bytes] = b""

    def keep_alive(self) -> bytes:
        """What a stream sends while it has nothing to say."""
        return b": keep-alive\n\n"

    @abstractmethod
    def opening(self) -> list[Json]:
        """The chunks that precede any update."""

    @abstractmethod
    def chunks(self, index: int, update: Update) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]:
        """The chunks that follow the last update."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]:
        """The chunks that end a stream in place of the rest."""

    @abstractmethod
    def spell(self, chunk: Json) -> bytes:
        """A chunk as a server-sent event."""

    @abstractmethod
    def gather(self, index: int, update: Update) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...


class ChoicesAnswer(Answer):
    """That of a chat completion or a completion."""

    END_OF_STREAM = END_OF_EVENTS
    _ID_PREFIX: ClassVar[str]
    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, request: ChoicesRequest) -> None:
        self._job = job
        self._include_usage = request.stream_options.include_usage
        self._returns_ids = request.return_token_ids
        self._returns_scores = request.prompt_logprobs is not None
        self._tokenizer = tokenizer
        self._head = {"id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._choices: dict[int, Json] = {}
        self._cached = [0] * len(job.prompts)
        self._written = self._drafted = self._accepted = 0

    def opening(self) -> list[Json]:
        return []

    def chunks(self, index: int, update: Update) -> list[Json]:
        self._count(index, update)
        return [self._chunk([delta]) for delta in self._with_ids(self._deltas(index, update), update)]

    def closing(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._include_usage else []

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def spell(self, chunk: Json) -> bytes:
        return event(chunk)

    def gather(self, index: int, update: Update) -> None:
        self._count(index, update)
        for delta in self._with_ids(self._deltas(index, update), update):
            choice = self._choices.setdefault(index, {"index": index, "logprobs": None})
            self._merge(choice, delta)
            choice |= {"finish_reason": delta["finish_reason"], "stop_reason": delta.get("stop_reason")}
            choice |= {name: delta[name] for name in ("prompt_token_ids", "prompt_logprobs") if name in delta}
            if self._returns_ids:
                choice.setdefault("token_ids", []).extend(delta["token_ids"])
            if delta["logprobs"] is not None:
                choice["logprobs"] = choice["logprobs"] or {}
                for name, values in delta["logprobs"].items():
                    choice["logprobs"].setdefault(name, []).extend(values)

    def whole(self) -> Json:
        choices = [choice for _, choice in sorted(self._choices.items())]
        return self._head | {"object": self._WHOLE_OBJECT, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _deltas(self, index: int, update: Update) -> list[Json]:
        """What `update` adds to choice `index`, as the choices of chunks."""

    @abstractmethod
    def _merge(self, choice: Json, delta: Json) -> None:
        """Add a delta's text to a whole choice."""

    def _with_ids(self, deltas: list[Json], update: Update) -> list[Json]:
        """The first of an update's deltas has its tokens, if they were asked for."""
        if not self._returns_ids:
            return deltas
        return [delta | {"token_ids": [] if place else update.token_ids} for place, delta in enumerate(deltas)]

    def _chunk(self, choices: list[Json]) -> Json:
        no_usage = {"usage": None} if self._include_usage else {}
        return self._head | {"object": self._CHUNK_OBJECT, "choices": choices} | no_usage

    def _count(self, index: int, update: Update) -> None:
        self._written += len(update.token_ids)
        self._drafted += update.speculation.drafted
        self._accepted += update.speculation.accepted
        if update.index == 0:
            self._cached[index // self._job.params.n] = update.num_cached_tokens

    def _usage(self) -> Json:
        read = sum(map(len, self._job.prompts))
        return {
            "prompt_tokens": read,
            "completion_tokens": self._written,
            "total_tokens": read + self._written,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._drafted - self._accepted,
            },
        }

    def _spell(self, token: int) -> str:
        """A token's text or, for part of a character, its bytes as OpenAI writes them."""
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatAnswer(ChoicesAnswer):
    _ID_PREFIX, _WHOLE_OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, request: ChatCompletionRequest) -> None:
        super().__init__(job, model, tokenizer, request)
        assert job.new_reader
        self._omits_thoughts = request.omits_thoughts
        self._about_the_prompt: Json = {"prompt_token_ids": job.prompts[0]} if self._returns_ids else {}
        self._readers = [job.new_reader() for _ in range(job.params.n)]
        self._calls = [0] * job.params.n
        self._drafting = [_Drafting() for _ in self._readers] if request.stream_options.include_drafters else None

    def opening(self) -> list[Json]:
        role = {"role": "assistant", "content": ""}
        first, *others = (self._chunk([_chat_delta(index, role)]) for index in range(self._job.params.n))
        return [first | self._about_the_prompt, *others]

    def chunks(self, index: int, update: Update) -> list[Json]:
        chunks = super().chunks(index, update)
        if index == 0 and update.prompt_logprobs is not None:
            return [self._chunk([_chat_delta(0, {})]) | _prompt_scores(update.prompt_logprobs), *chunks]
        return chunks

    def gather(self, index: int, update: Update) -> None:
        super().gather(index, update)
        if index == 0 and update.prompt_logprobs is not None:
            self._about_the_prompt |= _prompt_scores(update.prompt_logprobs)

    def whole(self) -> Json:
        return super().whole() | self._about_the_prompt

    def _usage(self) -> Json:
        usage = super()._usage()
        usage["completion_tokens_details"]["reasoning_tokens"] = sum(each.reasoning_tokens for each in self._readers)
        return usage

    def _deltas(self, index: int, update: Update) -> list[Json]:
        deltas = [_chat_delta(index, change) for change in self._changes(index, update)]
        if update.logprobs or ((self._returns_ids or self._drafting) and update.token_ids):
            deltas = deltas or [_chat_delta(index, {})]
        if self._drafting:
            self._drafting[index].annotate(deltas, update)
        if update.logprobs:
            scored = zip(update.token_ids, update.logprobs, strict=True)
            deltas[0]["logprobs"] = {"content": [self._position(token, position) for token, position in scored]}
        if update.finish_reason is not None:
            may_run = self._calls[index] and not self._readers[index].has_broken_call
            reason = "tool_calls" if update.finish_reason == "stop" and may_run else update.finish_reason
            deltas.append(_chat_delta(index, {}) | {"finish_reason": reason, "stop_reason": update.stop_reason})
        return deltas

    def _changes(self, index: int, update: Update) -> Iterator[Json]:
        for part in self._readers[index].read(update):
            match part:
                case CallStart(name, identity):
                    call = {"id": identity, "type": "function"}
                    function = {"name": name, "arguments": ""}
                    yield {"tool_calls": [{"index": self._calls[index], **call, "function": function}]}
                    self._calls[index] += 1
                case Arguments(text):
                    yield {"tool_calls": [{"index": self._calls[index] - 1, "function": {"arguments": text}}]}
                case Text(text):
                    yield {"content": text}
                case Reasoning(text) if not self._omits_thoughts:
                    yield dict.fromkeys(_REASONING_FIELDS, text)

    def _merge(self, choice: Json, delta: Json) -> None:
        message = choice.setdefault("message", {"role": "assistant", "content": "", "refusal": None})
        if content := delta["delta"].get("content"):
            message["content"] = (message["content"] or "") + content
        if reasoning := delta["delta"].get("reasoning"):
            message |= dict.fromkeys(_REASONING_FIELDS, message.get("reasoning", "") + reasoning)
        for call in delta["delta"].get("tool_calls", ()):
            if "id" in call:
                message["content"] = message["content"] or None
                message.setdefault("tool_calls", []).append({key: call[key] for key in ("id", "type", "function")})
            else:
                message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]

    def _position(self, token: int, position: PositionLogprobs) -> Json:
        def entry(token: int) -> Json:
            logprob = max(position[token].logprob, _LEAST_LOGPROB)
            return {"token": self._spell(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}

        likeliest = sorted(position, key=lambda other: position[other].rank)[: self._job.params.logprobs]
        return entry(token) | {"top_logprobs": [entry(other) for other in likeliest]}


class _Drafting:
    """What `stream_options.include_drafters` adds to the chunks of one choice."""

    def __init__(self) -> None:
        self._attribution = Attribution()
        self._tokens = self._passes = 0

    def annotate(self, deltas: list[Json], update: Update) -> None:
        self._attribution.add(update)
        self._tokens += len(update.token_ids)
        self._passes += update.speculation.passes
        for delta in deltas:
            delta["progress"] = {"tokens": self._tokens, "passes": self._passes}
            if text := delta["delta"].get("content") or delta["delta"].get("reasoning"):
                delta["drafters"] = [{"text": run, "drafter": name} for run, name in self._attribution.runs(text)]


def _prompt_scores(positions: list[PositionLogprobs | None]) -> Json:
    """vLLM's `prompt_logprobs`: for each position but the first, some tokens by their ids."""

    def entry(scored: Logprob) -> Json:
        logprob = max(scored.logprob, _LEAST_LOGPROB)
        return {"logprob": logprob, "rank": scored.rank, "decoded_token": scored.decoded_token}

    return {"prompt_logprobs": [each and {str(token): entry(each[token]) for token in each} for each in positions]}


def _chat_delta(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


class CompletionAnswer(ChoicesAnswer):
    _ID_PREFIX, _WHOLE_OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, request: ChoicesRequest) -> None:
        super().__init__(job, model, tokenizer, request)
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, where its next token's text begins."""

    def _deltas(self, index: int, update: Update) -> list[Json]:
        text, about_the_prompt = update.text, {}
        rows: list[tuple[int, PositionLogprobs | None, int]] = []
        if index not in self._offsets:
            prompt = index // self._job.params.n
            echo = self._job.echoes[prompt] if self._job.echoes else ""
            text, self._offsets[index] = echo + text, len(echo)
            tokens, scores = self._job.prompts[prompt], update.prompt_logprobs
            if self._returns_ids:
                about_the_prompt["prompt_token_ids"] = tokens
            if scores is not None and self._returns_scores:
                about_the_prompt |= _prompt_scores(scores)
            if scores is not None and self._job.echoes:
                rows += zip(tokens, scores, self._offsets_in(echo, tokens), strict=True)
        if update.logprobs:
            for token, position, written in zip(update.token_ids, update.logprobs, update.token_texts, strict=True):
                rows.append((token, position, self._offsets[index]))
                self._offsets[index] += len(written)
        if not (text or rows or about_the_prompt or update.finish_reason or (self._returns_ids and update.token_ids)):
            return []
        logprobs = None if self._job.params.logprobs is None else self._table(rows)
        ending = {"finish_reason": update.finish_reason, "stop_reason": update.stop_reason}
        return [{"index": index, "text": text, "logprobs": logprobs, **ending, **about_the_prompt}]

    def _merge(self, choice: Json, delta: Json) -> None:
        choice["text"] = choice.get("text", "") + delta["text"]

    def _table(self, rows: list[tuple[int, PositionLogprobs | None, int]]) -> Json:
        return {
            "tokens": [self._spell(token) for token, _, _ in rows],
            "token_logprobs": [
                position and max(position[token].logprob, _LEAST_LOGPROB) for token, position, _ in rows
            ],
            "top_logprobs": [position and self._alternatives(position) for _, position, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }

    def _alternatives(self, position: PositionLogprobs) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token in sorted(position, key=lambda token: position[token].rank):
            alternatives.setdefault(self._spell(token), max(position[token].logprob, _LEAST_LOGPROB))
        return alternatives

    def _offsets_in(self, text: str, tokens: list[int]) -> Iterator[int]:
        """Where each token begins. What the tokenizer added (a start token, a leading space) takes no room."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        offset = 0
        for token in tokens:
            yield offset
            piece = decoder.decode(self._tokenizer.token_bytes(token))
            if token in self._tokenizer.special_tokens and not text.startswith(piece, offset):
                continue
            offset += len(piece if text.startswith(piece, offset) else piece.removeprefix(" "))
