"""Finds a tensor under the names, and in the fused or stacked forms, in which checkpoints of one family save it."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

_PREFIXES = re.compile(r"^(_orig_mod\.|module\.|model\.|backbone\.|language_model\.|transformer\.)+")
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",
    ".router.layer.": ".router.",
    ".self_attn.gate_proj.": ".self_attn.g_proj.",
    "_codebook.weight": "_codebook",
}
_FUSED = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"}
_PROJECTION = re.compile(r"(?P<module>.+)\.(?P<role>q|k|v|gate|up|down)_proj\.(?P<kind>weight|bias)")
_EXPERT = re.compile(r"(?P<block>.+)\.experts\.(?P<number>\d+)")
_NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}

OTHER_PARTS = re.compile(r"(visual|vision_(tower|embedder)|multi_modal_projector|embed_(vision|audio)|audio_tower)\.")
"""Matches the short names of a multimodal model's tensors that text does not need."""


class Location(NamedTuple):
    name: str
    """A short name. Projections that have one location lie in it after each other: q, k, v, or gate, up."""
    expert: int | None = None
    """The place along the first axis, in a tensor that stacks all experts."""


def short_name(name: str) -> str:
    """Without the prefixes by which a bare model, a multimodal one and a wrapped one differ.

    A module that has two names gets one of them.
    """
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return _PREFIXES.sub("", name)


def locate(name: str, stored: Container[str]) -> Location | None:
    """`stored` has the short names of a checkpoint's tensors."""
    return next((location for location in _candidates(short_name(name)) if location.name in stored), None)


def _candidates(name: str) -> Iterator[Location]:
    yield Location(name)
    projection = _PROJECTION.fullmatch(name)
    if not projection:
        return
    module, role, kind = projection.groups()
    fused = _FUSED.get(role, role)
    yield Location(f"{module}.{'index_qk' if module.endswith('.indexer') else fused}_proj.{kind}")
    granites = f"{'output' if role == 'down' else 'input'}_linear.{kind}"
    if module.endswith(".shared_mlp"):
        yield Location(f"{module}.{granites}")
    if expert := _EXPERT.fullmatch(module):
        block, number = expert["block"], int(expert["number"])
        yield Location(f"{module}.{_NUMBERED[role]}.{kind}")
        yield Location(f"{block}.experts.{fused}_proj{'_bias' if kind == 'bias' else ''}", number)
        yield Location(f"{block}.experts.{role}_proj", number)
        yield Location(f"{block}.{granites}", number)
