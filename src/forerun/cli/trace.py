"""One self-contained page that shows an answer coloured by source, and the tree of guesses of each pass."""

from collections import Counter
from dataclasses import dataclass, field
from html import escape
from importlib import resources
from string import Template

from forerun.cli.answer import Answer
from forerun.cli.printer import DRAFTERS
from forerun.cli.terminal import printable
from forerun.outputs import Update
from forerun.text.tokenizer import Tokenizer

_NAMES = {"model": "draft model"}
_COLOURED = ("target", "model", "lookup")

# Pixels. A label is set in a monospaced font, so its width is known without measuring it.
_CHARACTER, _PADDING, _CHANCE, _GAP, _ROW, _HEIGHT = 7.3, 7, 27, 16, 25, 20
_LONGEST_LABEL = 18


@dataclass(slots=True)
class _Node:
    label: str
    source: str
    kept: bool
    reach: float | None = None
    children: list["_Node"] = field(default_factory=list)

    @property
    def width(self) -> int:
        cells = sum(2 if ord(character) >= 0x2E80 else 1 for character in self.label)
        return round(cells * _CHARACTER + 2 * _PADDING + (0 if self.reach is None else _CHANCE))


def trace_page(model: str, prompt: str, answer: Answer, tokenizer: Tokenizer) -> str:
    """The page of a traced answer with one sample. It has no script and loads nothing."""
    passes = [update for update in answer.updates if update.token_ids]
    roots = [answer.output.prompt_token_ids[-1], *(update.token_ids[-1] for update in passes)]
    counts = Counter(source or "target" for update in passes for source in update.sources)
    page = Template(resources.files(__package__).joinpath("trace.html").read_text(encoding="utf-8"))
    return page.substitute(
        model=_text(model),
        prompt=_text(prompt),
        figures="".join(f"<li>{_text(figure)}</li>" for figure in answer.figures()),
        legend="".join(
            f'<li><i class="{_css(source)}"></i>{_text(_NAMES.get(source, source))} <b>{count}</b></li>'
            for source, count in counts.most_common()
        ),
        text=_passage(passes, len(answer.output.outputs[0].text)),
        passes="\n".join(
            _card(number, update, _tree(root, update, tokenizer))
            for number, (root, update) in enumerate(zip(roots, passes, strict=False), 1)
        ),
    )


def _passage(passes: list[Update], length: int) -> str:
    """The answer's first `length` characters (a stop string is no part of it), each pass's linked to its tree."""
    links = []
    for number, update in enumerate(passes, 1):
        spans = []
        for text, source in zip(update.token_texts, update.sources, strict=True):
            if text := text[:length]:
                spans.append(f'<span class="{_css(source or "target")}">{_text(text)}</span>')
                length -= len(text)
        links.append(f'<a href="#pass-{number}" title="Pass {number}">{"".join(spans)}</a>')
    return "".join(links)


def _tree(root_token: int, update: Update, tokenizer: Tokenizer) -> _Node:
    """The pass's guesses, and the target's own token at the end of the accepted path."""
    root = _Node(_label(root_token, tokenizer), "root", kept=True)
    guesses = update.tree or []
    nodes = [_Node(_label(each.token, tokenizer), each.source, each.accepted, each.reach) for each in guesses]
    for guess, node in zip(guesses, nodes, strict=True):
        (root if guess.parent < 0 else nodes[guess.parent]).children.append(node)
    if update.sources[-1] is None:
        end = root
        while kept := [child for child in end.children if child.kept]:
            end = kept[0]
        end.children.append(_Node(_label(update.token_ids[-1], tokenizer), "target", kept=True))
    return root


def _card(number: int, update: Update, root: _Node) -> str:
    count, stats = len(update.token_ids), update.speculation
    guesses = (
        f"{stats.accepted} of {stats.drafted} guesses" if stats.drafted else ", ".join(stats.backoffs) or "no guess"
    )
    shapes: list[str] = []
    width, rows = _draw(root, 1, 0, shapes)
    return (
        f'<figure id="pass-{number}"><figcaption><b>Pass {number}</b> {count} token{"s" * (count != 1)}, '
        f'{_text(guesses)}</figcaption><svg width="{width + 1}" height="{rows * _ROW}" role="img" '
        f'aria-label="The tree of pass {number}">{"".join(shapes)}</svg></figure>'
    )


def _draw(node: _Node, left: int, row: int, shapes: list[str]) -> tuple[int, int]:
    """Add a subtree's shapes, its accepted path along the top. Returns its right edge and the first row below it."""
    middle = row * _ROW + _ROW // 2
    right = edge = left + node.width
    below = row
    for child in sorted(node.children, key=lambda child: (not child.kept, -(child.reach or 0))):
        drop = (below - row) * _ROW
        course = f"h3 q5 0 5 5 v{drop - 10} q0 5 5 5 h{_GAP - 13}" if drop else f"h{_GAP}"
        shapes.append(f'<path class="{"kept" if child.kept else "lost"}" d="M{edge} {middle} {course}"/>')
        child_right, below = _draw(child, edge + _GAP, below, shapes)
        right = max(right, child_right)
    chance = ""
    if node.reach is not None:
        chance = f'<text class="chance" x="{edge - 5}" y="{middle}">{node.reach:.0%}</text>'
    shapes.append(
        f'<g class="{"root" if node.source == "root" else _css(node.source)} {"kept" if node.kept else "lost"}">'
        f'<rect x="{left}" y="{middle - _HEIGHT // 2}" width="{node.width}" height="{_HEIGHT}" rx="5"/>'
        f'<text x="{left + _PADDING}" y="{middle}">{_text(node.label)}</text>{chance}</g>'
    )
    return right, max(below, row + 1)


def _label(token: int, tokenizer: Tokenizer) -> str:
    text = tokenizer.token_bytes(token).decode(errors="backslashreplace") or tokenizer.decode([token], False)
    label = printable(text.replace(" ", "·").replace("\n", "↵").replace("\t", "→")) or f"#{token}"
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"


def _css(source: str) -> str:
    return source if source in _COLOURED else "model" if source in DRAFTERS else "other"


def _text(text: str) -> str:
    return escape(printable(text))
