"""Stop strings for a chat's answer, which do not apply to the thoughts that come before it."""

from typing import Literal

from forerun.config.structural_tags import ThoughtTags
from forerun.text.stops import StopFinder


class AnswerStops:
    """Gives a `StopFinder` the answer, and passes on thoughts, their tags and the white space around them unchecked."""

    def __init__(self, finder: StopFinder, tags: ThoughtTags | None) -> None:
        self._finder = finder
        self._tags = tags
        self._stage: Literal["undecided", "thoughts", "answer"] = "answer"
        if tags is not None:
            self._stage = "thoughts" if tags.is_open else "undecided"
        self._has_thought = False
        self._seen = ""
        """The latest text, with special tokens, in which a tag is looked for."""
        self._held = ""
        """Text that may turn out to open a block."""

    def add(self, text: str, special: str, may_stop: bool) -> tuple[str, str | None]:
        """As `StopFinder.add`, for one token. `special` is its spelling, if it is left out of the text."""
        tags, written = self._tags, text or special
        if tags is None:
            return self._finder.add(text, may_stop)
        passed = ""
        if self._stage == "answer" and tags.anywhere and len(written) > 1 and tags.opener.startswith(written):
            passed, self._stage = self._finder.flush(), "undecided"
        if self._stage == "answer":
            return self._finder.add(text, may_stop)

        self._seen, self._held = self._seen + written, self._held + text
        if self._stage == "undecided" and self._seen.lstrip().startswith(tags.opener):
            self._stage = "thoughts"
        if self._stage == "thoughts":
            _, closer, after = self._seen.partition(tags.closer)
            end = len(self._held) - len(after)
            passed, self._held = passed + self._held[:end], self._held[end:]
            if not closer:
                self._seen = self._seen[-len(tags.closer) :]
                return passed, None
            self._stage, self._seen, self._has_thought = "undecided", after, True

        may_wait = tags.expected or self._has_thought
        if tags.opener.startswith(self._seen.lstrip() if may_wait else self._seen):
            return passed, None
        self._stage, self._seen = "answer", ""
        answer, stop = self._release(may_stop)
        return passed + answer, stop

    def flush(self) -> str:
        """The held text, once no more will come."""
        return self._release(may_stop=True)[0] + self._finder.flush()

    def _release(self, may_stop: bool) -> tuple[str, str | None]:
        held, self._held = self._held, ""
        answer = held.lstrip() if self._has_thought else held
        text, stop = self._finder.add(answer, may_stop)
        return held.removesuffix(answer) + text, stop
