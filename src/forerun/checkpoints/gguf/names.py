"""Finds the tensor of a GGUF file that holds one with a Hugging Face name."""

import re
from collections.abc import Container, Iterator
from functools import cache

from gguf import MODEL_ARCH_NAMES, TensorNameMap

from forerun.checkpoints.names import Location
from forerun.families.gguf import Gguf

_LAYER = re.compile(r"(?P<stack>model\.layers|backbone\.layers|transformer\.h)\.(?P<layer>\d+)\.(?P<rest>.+)")
_EXPERT = re.compile(r"(.+\.)?experts\.(?P<number>\d+)\.(?P<role>gate|up|down)_proj\.(?P<kind>weight|bias)")
_FUSED = {
    "attn_q": "attn_qkv",
    "attn_k": "attn_qkv",
    "attn_v": "attn_qkv",
    "attn_qkv": "attn_qkv_gate",
    "attn_gate": "attn_qkv_gate",
    "ffn_gate": "ffn_up",
    "ffn_gate_exps": "ffn_gate_up_exps",
    "ffn_up_exps": "ffn_gate_up_exps",
    **{f"hc_{branch}_{part}": f"hc_{branch}_down_inject" for branch in ("attn", "ffn") for part in ("down", "inject")},
    "ssm_beta": "ssm_beta_alpha",
    "ssm_alpha": "ssm_beta_alpha",
}
"""Where a matrix may be if it is not by itself. Those that share a tensor lie in it in this order."""
_DRAFTING = {
    "mtp.fc.weight": "eh_proj",
    "mtp.hyper_connection_mixer.hc_norm.weight": "hc_head_norm",
    "mtp.hyper_connection_mixer.input_mix_weight_down.weight": "hc_head_down",
    "mtp.hyper_connection_mixer.input_mix_weight_up.weight": "hc_head_up",
    "mtp.norm.weight": "shared_head_norm",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
}
"""The converter puts a multi-token module after the model's layers, with these under `nextn`."""


def locate(name: str, declared: Gguf, stored: Container[str], layers: int) -> Location:
    """If the file lacks the tensor, this is where it would usually be."""
    if name.startswith("mtp.") and "mtp.fc.weight" in stored:  # Ollama's converter renames only the layer's parts
        in_layer = next(_candidates(name.replace("mtp.", "model.", 1), declared)).name
        return Location(name if name in stored else in_layer.replace("blk.", "mtp.layers.", 1))
    if name in _DRAFTING:
        return Location(f"blk.{layers}.nextn.{_DRAFTING[name]}.weight")
    name = name.replace("mtp.layers.0.", f"model.layers.{layers}.")
    name = f"model.{name}" if name.startswith("layers.") else name  # a drafter's
    candidates = list(_candidates(name, declared))
    return next((location for location in candidates if location.name in stored), candidates[0])


def alternatives(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names or ()


def _candidates(name: str, declared: Gguf) -> Iterator[Location]:
    layer = _LAYER.fullmatch(name)
    if not layer:
        yield from map(Location, alternatives(declared.tensors.get(name) or _translated(name, declared)))
        return
    number, names = None, declared.tensors.get(layer["rest"])
    if expert := _EXPERT.fullmatch(layer["rest"]):
        names, number = f"ffn_{expert['role']}_exps.{expert['kind']}", int(expert["number"])
    first = f"{layer['stack']}.0.{layer['rest']}"
    for own in alternatives(names or _translated(first, declared).removeprefix("blk.0.")):
        yield Location(f"blk.{layer['layer']}.{own}", number)
        module, _, kind = own.rpartition(".")
        if module in _FUSED:
            yield Location(f"blk.{layer['layer']}.{_FUSED[module]}.{kind}", number)


def _translated(name: str, declared: Gguf) -> str:
    """An architecture's table may lack the matrices that it has fused, and Llama's has them."""
    architectures = (*declared.architectures, declared.named_as, "llama")
    tables = (_table(each) for each in architectures if each in MODEL_ARCH_NAMES.values())
    return next(filter(None, (table.get_name(name, try_suffixes=(".weight", ".bias")) for table in tables)), name)


@cache
def _table(architecture: str) -> TensorNameMap:
    return TensorNameMap(next(key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), 1)
