"""The formats in which families write their calls."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from forerun.chat import syntaxes
from forerun.chat.conversation import Call, Message
from forerun.chat.values import GEMMA_QUOTE
from forerun.chat.xml_calls import GLM_TAGS, glm_call, xml_call
from forerun.errors import InputError

ToolFormat = Literal[
    "hermes",
    "llama3_json",
    "mistral",
    "qwen3_xml",
    "qwen3_coder",
    "gemma4",
    "lfm2",
    "granite",
    "granite4",
    "openai",
    "glm45",
    "glm47",
    "nemotron_json",
]
"""vLLM's names."""

CALL, END_CALL = "<tool_call>", "</tool_call>"
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
"""These frame each of gpt-oss's messages."""

_JSON_OPENERS = ("<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]")
"""A model that has one as a token may write it, whatever its prompt asks for."""
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise InputError(f"A tool or a call holds something that is not JSON: {error}.") from None


def _arguments(call: Call) -> str:
    return call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)


def _json_call(call: Call, key: str = "arguments") -> str:
    return f'{{"name": {as_json(call.name)}, "{key}": {_arguments(call)}}}'


def _python_call(call: Call) -> str:
    if isinstance(call.arguments, str):
        return f"{call.name}({call.arguments})"
    keywords = [
        f"{key}={as_json(each) if isinstance(each, str) else repr(each)}" for key, each in call.arguments.items()
    ]
    return f"{call.name}({', '.join(keywords)})"


@dataclass(frozen=True)
class CallFormat:
    """A call follows its opener, in the format's own syntax or as JSON with a name and arguments."""

    name: str
    opener: str
    closer: str = ""
    syntax: syntaxes.Syntax | None = None
    serialize_one: Callable[[Call], str] = _json_call
    """For a template that shows no calls."""
    padding: str = ""
    """What stands between a tag and the call."""
    listed: bool = False
    """All the calls stand in one list."""
    arguments_key: str = "arguments"
    before_arguments: tuple[str, str] | None = None
    """Where the name stands apart from JSON arguments: a pattern of the text around it, and the tag after that."""
    bare_opener: str = ""
    """How its own syntax begins, which is plain enough to count as a call even without the opener."""
    other_tags: tuple[str, ...] = ()
    ends_of_turn: tuple[str, ...] = ()
    """Tokens after which the model expects a result, which a checkpoint may not list among its ends of text."""
    short_ids: bool = False
    """Its template takes only ids of nine letters and digits."""
    object_arguments: bool = False
    """Its template needs a call's arguments as an object, and the model has never seen a call written otherwise."""
    text_as_thoughts: bool = False
    """Its template has no place for text before a call but the thoughts."""

    def openers(self, tokens: Collection[str]) -> tuple[str, ...]:
        """Those that a model with these added tokens may write."""
        known = (self.opener, CALL, *(tag for tag in _JSON_OPENERS if tag in tokens))
        return tuple(dict.fromkeys(filter(None, known)))

    def serialize(self, calls: Sequence[Call]) -> str:
        """Calls as the model would write them."""
        serialized = list(map(self.serialize_one, calls))
        if self.listed:
            serialized = [f"[{', '.join(serialized)}]"]
        between = self.padding if self.opener else "\n"
        return between.join(f"{self.opener}{self.padding}{each}{self.padding}{self.closer}" for each in serialized)

    def in_text(self, message: Message) -> Message:
        """The message with its calls written after its text."""
        if not message.calls:
            return message
        return replace(message, text="\n".join(filter(None, (message.text, self.serialize(message.calls)))), calls=())

    def new_id(self, written: str, taken: Collection[str]) -> str:
        """An id that the model wrote is kept if it will do, so that the next prompt repeats the model's text."""
        if not self.short_ids:
            return f"call_{secrets.token_hex(12)}"
        return written if _SHORT_ID.fullmatch(written) and written not in taken else short_id(secrets.token_hex())


def short_id(identity: str) -> str:
    if _SHORT_ID.fullmatch(identity):
        return identity
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:9]


HERMES = CallFormat("hermes", CALL, END_CALL, padding="\n")
LLAMA = CallFormat(
    "llama3_json",
    "",
    serialize_one=lambda call: _json_call(call, "parameters"),
    arguments_key="parameters",
)
GRANITE = CallFormat("granite", "<|tool_call|>", listed=True)
MISTRAL_LIST = CallFormat("mistral", "[TOOL_CALLS]", listed=True, short_ids=True, object_arguments=True)
MISTRAL = CallFormat(
    "mistral",
    "[TOOL_CALLS]",
    syntax=syntaxes.mistral_call,
    serialize_one=lambda call: f"{call.name}[ARGS]{_arguments(call)}",
    before_arguments=(r"\[TOOL_CALLS\]\s*NAME(\[CALL_ID\][\w.:-]*)?", "[ARGS]"),
    other_tags=("[CALL_ID]", "[ARGS]"),
    short_ids=True,
    object_arguments=True,
)
QWEN_XML = replace(HERMES, name="qwen3_xml", syntax=xml_call, bare_opener="<function=", object_arguments=True)
GLM = replace(
    HERMES, name="glm45", syntax=glm_call, other_tags=GLM_TAGS, ends_of_turn=("<|observation|>",), object_arguments=True
)
NEMOTRON = CallFormat("nemotron_json", "<TOOLCALL>", "</TOOLCALL>", listed=True)
GEMMA = CallFormat(
    "gemma4",
    "<|tool_call>",
    "<tool_call|>",
    syntaxes.gemma_call,
    other_tags=(GEMMA_QUOTE,),
    ends_of_turn=("<|tool_response>",),
    object_arguments=True,
    text_as_thoughts=True,
)
LFM = CallFormat("lfm2", "<|tool_call_start|>", "<|tool_call_end|>", syntaxes.python_call, _python_call, listed=True)
HARMONY = replace(
    HERMES,
    name="openai",
    before_arguments=(r"to=functions\.NAME(?![\w.:-])(?:(?!<\|message\|>).)*", MESSAGE),
    other_tags=(START, CHANNEL, MESSAGE, END, "<|constrain|>"),
    ends_of_turn=("<|call|>", "<|return|>"),
    object_arguments=True,
    text_as_thoughts=True,
)

_BY_NAME = {each.name: each for each in (HERMES, LLAMA, GRANITE, MISTRAL, QWEN_XML, GEMMA, LFM, HARMONY, GLM, NEMOTRON)}
_BY_NAME |= {"qwen3_coder": QWEN_XML, "granite4": HERMES, "glm47": GLM}
_BY_MARK = {
    CHANNEL: HARMONY,
    GEMMA.opener: GEMMA,
    f"{CALL}\n<function=": QWEN_XML,
    GLM_TAGS[0]: GLM,
    CALL: HERMES,
    NEMOTRON.opener: NEMOTRON,
    MISTRAL.opener: MISTRAL,
    LFM.opener: LFM,
    GRANITE.opener: GRANITE,
    "<|start_header_id|>": LLAMA,
}


def call_format(sample: str, tokens: Collection[str], chosen: ToolFormat | None) -> CallFormat | None:
    """The format that is `chosen`, or that a template's prompts with tools and the model's added tokens show."""
    found = _BY_NAME[chosen] if chosen else next((each for mark, each in _BY_MARK.items() if mark in sample), None)
    if found is None and LFM.opener in tokens:  # Most of its templates show no call, and ask for no format.
        return LFM
    if found is MISTRAL and "[ARGS]" not in sample and "[ARGS]" not in tokens:
        return MISTRAL_LIST
    return found
