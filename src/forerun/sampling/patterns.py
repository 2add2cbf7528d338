"""A choice, a regular expression or a grammar, as llguidance takes it."""

import json

from forerun.config.structured import Constraint
from forerun.errors import InputError
from forerun.sampling.schemas.sizes import MAX_REQUIRED_STRING, pattern_length

MAX_BYTES = 64 * 1024
MAX_RULES = 1024
"""Of a grammar in GBNF, whose conversion takes time that grows with their square."""
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
"""It comes last, where it overrides a grammar's own options. `dictated_token` does that work a token at a time."""


def source_of(constraint: Constraint) -> str:
    """Raises InputError for one that is past the limits, or in no syntax that llguidance reads."""
    from llguidance import grammar_from

    kind, source = constraint
    texts = source if kind == "choice" else [source]
    if (size := sum(len(text.encode()) + 1 for text in texts) - 1) > MAX_BYTES:
        raise refusal(kind, f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    if kind == "choice":
        if max(map(len, texts)) > MAX_REQUIRED_STRING:
            raise refusal(kind, f"one of its texts is longer than the limit of {MAX_REQUIRED_STRING:,} characters")
        # One terminal, so that the parser has one item however many texts there are.
        return grammar_from("lark", f"start: TEXT\nTEXT: {' | '.join(map(json.dumps, texts))}")
    if kind == "regex" and pattern_length(source) > MAX_REQUIRED_STRING:
        raise refusal(kind, f"it takes more than the limit of {MAX_REQUIRED_STRING:,} characters to match")
    if kind == "grammar" and source.count("::=") > MAX_RULES:
        raise refusal(kind, f"it has more than the limit of {MAX_RULES:,} rules")
    try:
        return grammar_from(kind, source) + (_NO_FORCING if kind == "grammar" else "")
    except ValueError as error:
        cause = str(error).removeprefix("Failed to convert the grammar from GBNF to Lark: ")[:300]
        raise refusal(kind, f"it has no rule `start:`, as in Lark, and read as GBNF it gives: {cause}") from None


def refusal(kind: str, cause: str) -> InputError:
    return InputError(f"The {kind} cannot be enforced: {cause}.")
