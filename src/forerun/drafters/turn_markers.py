"""Shows a draft model a conversation in its own chat format, in which it guesses better than in the target's."""

import re

from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer

_CONTENT = "\N{SYMBOL FOR NULL}"  # stands for what each turn says
_SHORTEST = 5  # bytes, spaces aside; anything shorter would also be found in what the turns say


class TurnMarkers:
    """Replaces what the target's template writes around the turns with what the draft model's writes there."""

    def __init__(self, target: Tokenizer, draft: Tokenizer) -> None:
        pairs = zip(_markers(target), _markers(draft), strict=False)
        self._replacements = {theirs: own for theirs, own in pairs if len(theirs.strip()) >= _SHORTEST}
        self._pattern = re.compile(b"|".join(map(re.escape, sorted(self._replacements, key=len, reverse=True))))

    def translate(self, prompt: bytes) -> bytes:
        return self._pattern.sub(lambda found: self._replacements[found[0]], prompt) if self._replacements else prompt


def _markers(tokenizer: Tokenizer) -> list[bytes]:
    """The text before the first user's turn, before an assistant's, and before a later user's. Empty if unknown."""
    turns = [{"role": role, "content": _CONTENT} for role in ("user", "assistant", "user")]
    try:
        *markers, _ = tokenizer.render_chat(turns).split(_CONTENT)
    except InputError:
        return []
    return [marker.encode() for marker in markers] if len(markers) == len(turns) else []
