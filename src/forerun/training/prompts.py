"""The prompts that training data is generated from: the user's data, or synthetic ones from `prompts.toml`."""

import hashlib
import logging
import random
import re
import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from forerun.chat.conversation import Conversation, Message
from forerun.chat.template import ChatTemplate
from forerun.errors import InputError
from forerun.files.samples import Sample

logger = logging.getLogger("forerun.training")

_ANSWER_TOKENS = 160  # many short answers teach more than a few long ones
_ANSWER_TEMPERATURE = 0.6  # answers vary, but stay near the greedy ones that a head must foresee
_REQUEST_TEMPERATURE = 0.9  # for the words that the target adds to a request, where variety is the aim
_MARK = "\ue000"  # stands for the user's words, to find what a chat template puts around them


class Piece(NamedTuple):
    """Tokens that the target reads, and how many it may then write. It stops sooner at an end-of-text token."""

    given: Sequence[int]
    written: int = 0
    temperature: float = _ANSWER_TEMPERATURE


Prompt = Sequence[Piece]
"""Most have one piece. With two, the target first finishes the user's request, and then answers it."""


def user_prompts(samples: Sequence[Sample], template: ChatTemplate, length: int) -> dict[int, Prompt]:
    """Prompts of at most `length` tokens. Each is numbered by its hash, so a run resumes even if the file has grown.

    The order is the hashes', so that a run which cannot read them all gets a fair sample.
    """
    prompts: list[Prompt] = []
    room = max(length - _ANSWER_TOKENS, length // 2)
    shortened = 0
    for sample in samples:
        try:
            tokens, is_prompt = _encode(sample, template)
        except InputError as error:
            raise InputError(f"{sample.where}: {error}") from None
        if not is_prompt:
            prompts += _pieces(tokens, length)
        elif tokens:
            shortened += len(tokens) > room
            prompts.append(_answered(tokens if len(tokens) <= room else tokens[: room // 2] + tokens[-(room // 2) :]))
    if shortened:
        logger.warning("%d of the prompts have over %s tokens, so their middles are left out.", shortened, f"{room:,}")
    return dict(sorted((_number(prompt), prompt) for prompt in prompts))


def is_users(number: int) -> bool:
    """Whether a prompt came from the user's data, whose numbers are hashes. Built-in ones count up from 0."""
    return number >= 1 << 32


def _encode(sample: Sample, template: ChatTemplate) -> tuple[list[int], bool]:
    """Its tokens, and whether they call for an answer."""
    if isinstance(sample.content, str):
        return template.tokenizer.encode(sample.content), False
    if sample.content[-1]["role"] == "assistant":
        return template.render(Conversation.read(sample.content, add_generation_prompt=False)).tokens(), False
    return template.encode(sample.content), True


def _pieces(tokens: list[int], length: int) -> Iterator[Prompt]:
    return ([Piece(tokens[start : start + length])] for start in range(0, len(tokens), length))


def _answered(prompt: Sequence[int]) -> Prompt:
    return [Piece(prompt, _ANSWER_TOKENS)]


def _number(prompt: Prompt) -> int:
    return int.from_bytes(hashlib.blake2b(repr(prompt[0].given).encode(), digest_size=7).digest())


class SyntheticPrompts:
    """An endless, repeatable series of varied requests."""

    def __init__(self, template: ChatTemplate) -> None:
        patterns = tomllib.loads(resources.files(__package__).joinpath("prompts.toml").read_text("utf-8"))
        self._requests, self._words = patterns["requests"], patterns["words"]
        self._tokenizer = template.tokenizer
        self._before, self._after = "", "\n\n"
        if self._tokenizer.has_chat_template:
            self._before, _, self._after = template.render(Conversation([Message("user", _MARK)])).text.partition(_MARK)

    def __call__(self, number: int) -> Prompt:
        draw = random.Random(number)
        (request,) = draw.choices(self._requests, [request["weight"] for request in self._requests])
        text = re.sub(r"\{(\w+)\}", lambda slot: draw.choice(self._words[slot[1]]), draw.choice(request["texts"]))
        opening = self._before + text.replace("$ ", "$")
        encode, add_start = self._tokenizer.encode, not self._tokenizer.has_chat_template
        if "finish" not in request:
            return _answered(encode(opening + self._after, add_start))
        begun = Piece(encode(opening, add_start), request["finish"], _REQUEST_TEMPERATURE)
        return [begun, *_answered(encode(self._after, False))]
