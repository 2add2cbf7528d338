"""A choice, a regular expression or a grammar, as llguidance takes it."""

import json
import re

from llguidance import grammar_from, regex_to_lark

from forerun.config.structured import Constraint
from forerun.errors import InputError
from forerun.sampling.gbnf import gbnf_to_lark
from forerun.sampling.schemas.sizes import MAX_REQUIRED_STRING, pattern_length

MAX_BYTES = 64 * 1024
MAX_RULES = 1024
"""Of a grammar in GBNF, whose conversion takes time that grows with their square."""
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
"""It comes last, where it overrides a grammar's own options. `forced_token` does that work a token at a time."""
_LARK_START = re.compile(r"^[ \t]*+(%llguidance\b|[?!]*+start(\.\d+|\[[^\]\n]*+\])*+[ \t]*+:(?!:=))", re.MULTILINE)
_LARK_PIECE = re.compile(r""""(?:\\.|[^"\\])*+"?|(?://|#).*|<[^<>\s]++>|/(?P<regex>(?:\\.|[^/\\\n])++)/""")
_ASCII_CLASSES = "dw"
"""`\\d`, `\\w` and their opposites, as in a schema's `pattern`. There too, `\\s` covers Unicode."""


def source_of(constraint: Constraint) -> str:
    """Raises InputError for one that is past the limits, or in no syntax that llguidance reads."""

    kind, source = constraint
    texts = source if kind == "choice" else [source]
    if (size := sum(len(text.encode()) + 1 for text in texts) - 1) > MAX_BYTES:
        raise refusal(kind, f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    if kind == "choice":
        if max(map(len, texts)) > MAX_REQUIRED_STRING:
            raise refusal(kind, f"one of its texts is longer than the limit of {MAX_REQUIRED_STRING:,} characters")
        # One terminal, so that the parser has one item however many texts there are.
        return grammar_from("lark", f"start: TEXT\nTEXT: {' | '.join(map(json.dumps, texts))}")
    if kind == "regex":
        if pattern_length(source) > MAX_REQUIRED_STRING:
            raise refusal(kind, f"it takes more than the limit of {MAX_REQUIRED_STRING:,} characters to match")
        return f"start: {_lark_regex(source)}"
    return _as_lark(source) + _NO_FORCING


def _as_lark(grammar: str) -> str:
    if _LARK_START.search(grammar):
        return _LARK_PIECE.sub(lambda piece: _lark_regex(piece["regex"]) if piece["regex"] else piece[0], grammar)
    if grammar.count("::=") > MAX_RULES:
        raise refusal("grammar", f"it has more than the limit of {MAX_RULES:,} rules")
    try:
        return gbnf_to_lark(grammar)
    except ValueError as error:
        cause = f"it has no rule `start:`, as in Lark, and read as GBNF it gives: {str(error)[:300]}"
        raise refusal("grammar", cause) from None


def _lark_regex(pattern: str) -> str:

    return f"/{regex_to_lark(pattern, _ASCII_CLASSES)}/"


def refusal(kind: str, cause: str) -> InputError:
    return InputError(f"The {kind} cannot be enforced: {cause}.")
