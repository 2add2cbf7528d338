"""Gives a file from Ollama's converter, which it calls a blob, the keys and the tensors' names of llama.cpp's."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.checkpoints.gguf.header import ARCHITECTURE, GgufTensor
from forerun.families import FAMILIES
from forerun.families.gguf import Blob, Gguf

_DECLARED = [family.gguf for family in FAMILIES.values() if "gguf" in vars(family)]
RENAMED = {each.ollama.architecture: each for each in _DECLARED if each.ollama.architecture}
"""What families declare, by Ollama's own names for their architectures."""

_MEDIA = ("v.", "a.", "mm.", "model.vision_tower.")  # tensors for images and sound, which llama.cpp keeps apart
_OWN_KEYS = re.compile(r"tokenizer\.ggml\.add_(padding|unknown)_token|\w+\.(mm|vision)\..+")
_LAYER = re.compile(r"(blk\.\d+\.)?(.*)", re.DOTALL)
_BLANKS = (0, "", "default")


class Translated(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    blob: Blob
    """What the family declares, or nothing if the file is not Ollama's."""


def translate(metadata: dict[str, Any], tensors: dict[str, GgufTensor]) -> Translated:
    own = metadata[ARCHITECTURE]
    declared = RENAMED.get(own) or next((each for each in _DECLARED if own in each.architectures), Gguf(()))
    blob, usual = declared.ollama, declared.architectures[0] if own in RENAMED else own
    keys = {key: _key(key, own, usual, blob) for key in metadata}
    names = {name: _name(name, blob, tensors) for name in tensors if not name.startswith(_MEDIA)}
    if blob.architecture:
        is_blob = own in RENAMED
    else:
        is_renamed = any(old != new for old, new in (*keys.items(), *names.items()))
        is_blob = is_renamed or len(names) < len(tensors) or any(map(_OWN_KEYS.fullmatch, metadata))
    if not is_blob:
        return Translated(metadata, tensors, Blob())
    # The converter writes a zero or an empty string for a setting that the model's config lacked.
    stated = {keys[key]: value for key, value in metadata.items() if not _is_blank(key, value)}
    known = {f"tokenizer.{key}": value for key, value in blob.tokenizer.items()}
    renamed = {new: tensors[old]._replace(name=new) for old, new in names.items()}
    return Translated(known | stated | {ARCHITECTURE: usual}, renamed, blob)


def _key(key: str, own: str, usual: str, blob: Blob) -> str:
    architecture, _, rest = key.partition(".")
    return f"{usual}.{blob.keys.get(rest, rest)}" if architecture == own else key


def _name(name: str, blob: Blob, tensors: Mapping[str, GgufTensor]) -> str:
    usual = _LAYER.sub(lambda parts: (parts[1] or "") + blob.tensors.get(parts[2], parts[2]), name, count=1)
    return name if usual in tensors else usual


def _is_blank(key: str, value: object) -> bool:
    is_optional = ".rope." in key or key in ("tokenizer.ggml.pre", "tokenizer.chat_template")
    return is_optional and value is not False and value in _BLANKS
