"""How a model frames its reasoning, and how it is asked for more or less of it."""

import re
from dataclasses import dataclass, replace
from typing import Literal, Self

from forerun.chat.capabilities import Render
from forerun.chat.conversation import Conversation, Json, Message
from forerun.chat.formats import CHANNEL, END, MESSAGE, START
from forerun.errors import InputError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ReasoningParser = Literal["auto", "deepseek_r1", "qwen3", "olmo3", "mistral", "granite", "gemma4", "openai_gptoss"]
"""vLLM's names, for the families that load."""

EFFORT_BUDGETS: dict[Effort | None, int] = {"minimal": 128, "low": 1024, "medium": 8192}
"""Tokens of thoughts, for a template that does not read the effort itself."""

_NEAREST_LEVEL = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str
    gap: str = ""
    """What follows the closer."""
    last_space: str = ""
    """What a model writes before the closer. Thoughts that are cut off without it may not seem over to the model."""
    answer_head: str = ""
    """What must come before an answer, though not before a call."""
    added_ending: str = ""
    """What its template adds to the thoughts without trimming them, though the model's own end with it."""
    always_apart: bool = False
    """Its tags are special tokens, so within an answer's text nothing would show where the thoughts end."""


THINK = ThoughtFormat("<think>", "</think>", gap="\n\n", last_space="\n")
CHANNELS = ThoughtFormat(
    f"{CHANNEL}analysis{MESSAGE}", END, f"{START}assistant", answer_head=f"{CHANNEL}final{MESSAGE}", always_apart=True
)
_FORMATS = {
    "openai_gptoss": CHANNELS,
    "gemma4": ThoughtFormat("<|channel>thought\n", "<channel|>", last_space="\n", added_ending="\n", always_apart=True),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    **dict.fromkeys(("deepseek_r1", "qwen3", "olmo3"), THINK),
    "granite": ThoughtFormat("Here is my thought process:", "Here is my response:", gap="\n"),
}


@dataclass(frozen=True)
class ThoughtStyle:
    """What one model's template does with reasoning."""

    format: ThoughtFormat
    known: bool
    """Whether the model is known to reason. If not, a block in `<think>` tags is still read as one."""
    has_switch: bool = False
    reads_effort: bool = False
    padding: str = ""
    """What follows the opener where the template opens the block."""

    @classmethod
    def probe(cls, render: Render, source: str, chosen: ReasoningParser | None) -> Self:
        def prompt(**variables: str | bool) -> str:
            try:
                return render(Conversation([Message("user", "probe")], variables=variables))
            except InputError:
                return ""

        named = _FORMATS.get(chosen or "auto")
        found = named or next((each for each in _FORMATS.values() if _mentions(source, each)), None)
        form = found or THINK
        on, off = (prompt(enable_thinking=each, thinking=each) for each in (True, False))
        if closed := re.search(rf"{re.escape(form.closer)}(\s+)\Z", off):
            form = replace(form, gap=closed[1])
        opened = re.search(rf"{re.escape(form.opener)}(\s*)\Z", on)
        return cls(
            form,
            known=found is not None,
            has_switch=on != off,
            reads_effort=prompt(reasoning_effort="low") != prompt(reasoning_effort="high"),
            padding=opened[1] if opened else "",
        )

    def variables(self, effort: Effort | None) -> Json:
        """Templates differ in the name of their switch, and know three levels of effort at most."""
        if effort is None:
            return {}
        switch = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        return switch | ({"reasoning_effort": _NEAREST_LEVEL.get(effort, effort)} if self.reads_effort else {})

    def serialize(self, thoughts: str) -> str:
        """A block as the model would have written it."""
        padding = "" if thoughts[:1].isspace() else self.padding
        return f"{self.format.opener}{padding}{thoughts}{self.format.closer}{self.format.gap}"


def _mentions(source: str, form: ThoughtFormat) -> bool:
    return form.opener.strip() in source or (form is THINK and form.closer in source)
