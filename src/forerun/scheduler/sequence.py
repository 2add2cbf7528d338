"""The scheduler's record of one sample."""

from dataclasses import replace

from forerun.step import Admission


class Sequence:
    __slots__ = ("admission", "cached_tokens", "computed", "id", "pages", "published", "tokens")

    def __init__(self, admission: Admission) -> None:
        self.id = admission.sequence_id
        self.admission = admission
        self.tokens = list(admission.tokens)
        self.pages: list[int] = []
        self.computed = 0
        """How many of `tokens` have their keys in `pages`."""
        self.published = 0
        """How many of `pages` the prefix cache has been offered."""
        self.cached_tokens: int | None = None
        """How many tokens the prefix cache gave when it was first admitted."""

    @property
    def has_written(self) -> bool:
        return len(self.tokens) > self.admission.prompt_length

    @property
    def decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1 and self.has_written

    @property
    def finished(self) -> bool:
        full = len(self.tokens) >= self.admission.max_length
        if self.has_written:
            return full or self.tokens[-1] in self.admission.stop_tokens
        return full and self.computed == len(self.tokens)

    @property
    def needs_whole_prompt(self) -> bool:
        """Whether each row of its prompt must be computed, because their log-probabilities are still owed."""
        return self.admission.params.prompt_logprobs is not None and not self.has_written

    def introduction(self) -> Admission:
        """What a worker that does not know this sequence must be told."""
        return replace(self.admission, tokens=list(self.tokens))
