"""How a model frames its reasoning, and how it is asked for more or less of it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from forerun.chat.capabilities import Render
from forerun.chat.conversation import Conversation, Json, Message
from forerun.chat.formats import CHANNEL, END, MESSAGE, START
from forerun.errors import InputError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ReasoningParser = Literal[
    "auto", "deepseek_r1", "qwen3", "olmo3", "glm45", "nemotron_v3", "mistral", "granite", "gemma4", "openai_gptoss"
]
"""vLLM's names, for the families that load."""

EFFORT_BUDGETS: dict[Effort | None, int] = {"minimal": 128, "low": 1024, "medium": 8192}
"""Tokens of thoughts, for a template that does not read the effort itself."""

_LEVELS: tuple[Effort, ...] = get_args(Effort)
_USUAL_LEVELS: tuple[Effort, ...] = ("low", "medium", "high")
_NO_LEVEL = "probe_level"
_SWITCHES = ("enable_thinking", "thinking")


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


THINK = ThoughtFormat("<think>", "</think>", gap="\n\n", last_space="\n")
CHANNELS = ThoughtFormat(
    f"{CHANNEL}analysis{MESSAGE}", END, f"{START}assistant", answer_head=f"{CHANNEL}final{MESSAGE}"
)
_FORMATS = {
    "openai_gptoss": CHANNELS,
    "gemma4": ThoughtFormat("<|channel>thought\n", "<channel|>", last_space="\n", added_ending="\n"),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    **dict.fromkeys(("deepseek_r1", "qwen3", "olmo3", "glm45", "nemotron_v3"), THINK),
    "granite": ThoughtFormat("Here is my thought process:", "Here is my response:", gap="\n"),
}


@dataclass(frozen=True)
class ThoughtStyle:
    """What one model's template does with reasoning."""

    format: ThoughtFormat
    known: bool
    """Whether the model is known to reason. If not, a block in `<think>` tags is still read as one."""
    special_tags: bool = False
    """Its tags are special tokens. No text mentions those, so a block may also begin in the middle of an answer."""
    has_switch: bool = False
    levels: tuple[Effort, ...] = ()
    """The values that the template takes as `reasoning_effort`, in rising order."""
    reads_effort: bool = False
    """Whether it tells the model to think less or more. If not, a budget stands for the effort."""
    padding: str = ""
    """What the template puts between the opener and the thoughts."""

    @classmethod
    def probe(
        cls, render: Render, source: str, special_tokens: Collection[str], chosen: ReasoningParser | None
    ) -> Self:
        def prompt(variables: Json, *answer: Message) -> str:
            try:
                return render(Conversation([Message("user", "probe"), *answer], (), not answer, variables=variables))
            except InputError:
                return ""

        named = _FORMATS.get(chosen or "auto")
        found = named or next((each for each in _FORMATS.values() if _mentions(source, each)), None)
        form = found or THINK
        levels = _levels(lambda level: prompt(dict.fromkeys(_SWITCHES, True) | {"reasoning_effort": level}), source)
        style = cls(form, found is not None, form.closer in special_tokens, levels=levels)
        on, low = prompt(style.variables("high")), prompt(style.variables("low"))
        off = prompt(style.variables("none"))
        if closed := re.search(rf"{re.escape(form.closer)}(\s+)\Z", off):
            form = replace(form, gap=closed[1])
        answered = prompt(style.variables("high"), Message("assistant", "probe", reasoning="probe thoughts"))
        ended = prompt(style.variables("high"), Message("assistant", "probe", reasoning="probe thoughts\n"))
        if f"probe thoughts\n\n{form.closer}" in ended:
            form = replace(form, added_ending="\n")
        opener = re.escape(form.opener)
        opened = re.search(rf"{opener}(\s*)\Z", on) or re.search(rf"{opener}(\s*)probe thoughts", answered)
        lowest = prompt(style.variables("minimal"))
        return replace(
            style, format=form, has_switch=off != lowest, reads_effort=low != on, padding=opened[1] if opened else ""
        )

    def variables(self, effort: Effort | None) -> Json:
        """Templates differ in the name of their switch, and in the levels that they take."""
        if effort is None:
            return {}
        switch = dict.fromkeys(_SWITCHES, effort != "none")
        levels = [level for level in self.levels if level != "none" or effort == "none"]
        if not levels:
            return dict(switch)
        # Of two that are equally near, the higher wins.
        nearest = min(reversed(levels), key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(effort)))
        return switch | {"reasoning_effort": nearest}

    def padded(self, thoughts: str) -> str:
        return thoughts if thoughts[:1].isspace() else self.padding + thoughts

    def serialize(self, thoughts: str) -> str:
        """A block as the model would have written it."""
        return f"{self.format.opener}{self.padded(thoughts)}{self.format.closer}{self.format.gap}"


def _levels(prompt: Callable[[str], str], source: str) -> tuple[Effort, ...]:
    """A template refuses a level that it does not know, or repeats it to the model, or falls back on its default."""
    if "reasoning_effort" not in source:
        return ()
    unknown = prompt(_NO_LEVEL)
    if _NO_LEVEL in unknown.lower():
        return _USUAL_LEVELS
    prompts = {level: text for level in _LEVELS if (text := prompt(level))}
    defaults = [level for level, text in prompts.items() if text == unknown]
    named = [level for level in defaults if re.search(f"['\"]{level}['\"]", source)]
    return tuple(level for level in prompts if level not in defaults or level in (named or defaults))


def _mentions(source: str, form: ThoughtFormat) -> bool:
    return form.opener.strip() in source or (form is THINK and form.closer in source)
