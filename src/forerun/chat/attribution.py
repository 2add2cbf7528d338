"""Which drafter foresaw each character of an answer's parts."""

from itertools import groupby
from operator import itemgetter

from forerun.outputs import Update


class Attribution:
    """Follows one sample. Its parts lag behind its tokens, and lack the tags and spaces that the reader dropped."""

    def __init__(self) -> None:
        self._text = ""
        """What the engine has written and no part has had yet."""
        self._drafters: list[str | None] = []
        """For each character of `_text`."""

    def add(self, update: Update) -> None:
        for text, drafter in zip(update.token_texts, update.sources, strict=True):
            self._text += text
            self._drafters += [drafter] * len(text)

    def runs(self, text: str) -> list[tuple[str, str | None]]:
        """The next part's text, in pieces that each have one drafter, or None where the target wrote it unforeseen."""
        if (start := self._text.find(text)) < 0:
            return [(text, None)]
        end = start + len(text)
        characters = zip(text, self._drafters[start:end], strict=True)
        self._text, self._drafters = self._text[end:], self._drafters[end:]
        return [("".join(map(itemgetter(0), run)), drafter) for drafter, run in groupby(characters, itemgetter(1))]
