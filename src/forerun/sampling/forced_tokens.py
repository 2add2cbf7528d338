"""The next token of a text that a user's grammar forces, found from masks alone.

llguidance works out a forced text to its end in one call, and a short grammar can force gigabytes.
"""

import numpy as np
from llguidance import LLMatcher, LLTokenizer

_MOST_PREFIXES = 256  # More tokens than this do not all begin one text.


def forced_token(trie: LLTokenizer, matcher: LLMatcher) -> list[int]:
    """The longest token within the forced text, or none. The matcher is left where it was."""
    allowed = _allowed(trie, matcher)
    if len(allowed) < 2:
        return list(allowed)
    text = max(allowed.values(), key=len)
    if not all(each and text.startswith(each) for each in allowed.values()):
        return []
    longest = next(token for token, each in allowed.items() if each == text)
    # A choice may lie inside that token, where no other token happens to reach it.
    taken = 0
    try:
        while taken < len(text) - 1:
            byte = next((token for token, each in allowed.items() if len(each) == 1), None)
            if byte is None or not matcher.consume_token(byte):
                return []
            taken += 1
            allowed = _allowed(trie, matcher)
            if {each[:1] for each in allowed.values()} != {text[taken : taken + 1]}:
                return []
    finally:
        if taken:
            matcher.rollback(taken)
    return [longest]


def _allowed(trie: LLTokenizer, matcher: LLMatcher) -> dict[int, bytes]:
    """The next tokens with their bytes, of which a special one has none. Empty if they are many or the text may end."""
    if matcher.is_stopped() or matcher.is_accepting():
        return {}
    bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
    mask = np.unpackbits(bits, count=trie.vocab_size, bitorder="little").view(np.bool_)
    if matcher.is_error() or np.count_nonzero(mask) > _MOST_PREFIXES:
        return {}
    tokens = np.flatnonzero(mask).tolist()
    return {token: b"" if trie.is_special_token(token) else trie.decode_bytes([token]) for token in tokens}
