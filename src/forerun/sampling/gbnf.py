"""llama.cpp's GBNF as Lark. llguidance converts it, after the changes that keep its conversion from going wrong."""

import re
from collections.abc import Iterator
from typing import Any

from llguidance import gbnf_to_lark as gbnf

_PIECE = re.compile(
    r"""(?P<literal>"(?:\\.|[^"\\])*+"?)|(?P<set>\[(?:\\.|[^\]\\])*+\]?)|(?P<gap>(?:\s|#[^\n]*)++)""", re.DOTALL
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|[\x00-\x1f&~]", re.DOTALL)


def gbnf_to_lark(text: str) -> str:
    """Raises ValueError, with the cause, for a text that is not GBNF.

    Rules get numbers for names, since Lark reserves `start` and would take `a-b` and `a_b` for one rule. The root gets
    a rule of its own: without recursion the whole grammar is then one terminal, which matches every one of its texts.
    """

    try:
        rules = gbnf.GrammarParser().parse(_PIECE.sub(_respelled, text))
        if "root" not in rules:
            raise ValueError("No 'root' rule found")
        numbered = {name: f"r{number}" for number, name in enumerate(rules)}
        for rule in rules.values():
            rule.name, rule.comment = numbered[rule.name], ""
            for node in _nodes(rule):
                if isinstance(node, gbnf.RuleRefNode):
                    if node.name not in numbered:
                        raise ValueError(f"Rule '{node.name}' not found")
                    node.name = numbered[node.name]
                elif isinstance(node, gbnf.RegexNode) and node.rx == ".":
                    node.rx = "(?s:.)"  # in GBNF it matches a line break too
        root = gbnf.RuleNode("root", gbnf.RuleRefNode(numbered["root"]), "")
        rules = {rule.name: rule for rule in (root, *rules.values())}
        gbnf.resolve(rules)
        return "\n".join(map(str, rules.values()))
    except (gbnf.GbnfToLarkError, RecursionError, IndexError) as error:
        raise ValueError(str(error)) from None


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in node.children():
        yield from _nodes(child)


def _respelled(piece: re.Match[str]) -> str:
    if piece["gap"]:  # llguidance ends a rule at a line break, even if an alternative follows
        return " " if piece.string.startswith("|", piece.end()) else piece[0]
    return _ESCAPE.sub(_plain_escape, piece[0])


def _plain_escape(escape: re.Match[str]) -> str:
    """An ASCII character by its code, and any other as itself, which llguidance reads in a literal and in a set."""
    name = escape[1]
    if name is None:
        code = ord(escape[0])
    elif len(name) > 1:
        code = int(name[1:], 16)
    elif name in "[]-":
        code = ord(name)
    else:
        return escape[0]
    if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
        raise ValueError(f"{escape[0]} is not a character")
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
