"""A head on disk: config.json and model.safetensors, laid out as a model's are so that the hub can hold one."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forerun.checkpoints.cache.folder import heads_folder
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.checkpoints.source import CONFIG, WEIGHTS
from forerun.checkpoints.writing import write_tensors
from forerun.config.model_fields import Fields, read_json
from forerun.drafters.head.network import HeadSpec, deepest_exit
from forerun.errors import ModelError
from forerun.files.atomic import write_atomically
from forerun.runtime.lineage import lineage
from forerun.runtime.spec import ModelSpec

logger = logging.getLogger(__name__)

MODEL_TYPE = "forerun_head"
_VERSION = 1
_EXIT_VERSION = 2  # of a head with an early exit
VOCABULARY = "vocabulary"
"""The tensor that lists the tokens of the trimmed output layer."""

_WAY_OUT = "Copy it again, or make a new one with `forerun train`."


@dataclass(frozen=True)
class Head:
    spec: HeadSpec
    tensors: Mapping[str, Tensor]


def is_head(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == MODEL_TYPE


def cached_head(target: Checkpoint) -> Path | None:
    """The target's own head, or else one for the model that it was made from."""
    if not os.path.isdir(heads_folder()):  # spares those who never trained one the fingerprint
        return None
    folder = heads_folder() / fingerprint(target)
    if os.path.isfile(folder / CONFIG):
        return folder
    if target.is_converted:
        wanted = lineage(target)
        for path in sorted(heads_folder().glob(f"*/{CONFIG}")):
            with suppress(ModelError):  # another model's head may be damaged
                if Fields(read_json(path), str(path)).section("target").get("lineage") == wanted:
                    return path.parent
    return None


def write_head(folder: Path, head: Head, target: Checkpoint, training: Mapping[str, Any]) -> None:
    """The weights carry their own checksum and go first, so a kill between the files leaves only stale notes."""
    tensors = {name: _stored(name, tensor, head.spec) for name, tensor in head.tensors.items()}
    config = {
        "model_type": MODEL_TYPE,
        "version": _EXIT_VERSION if head.spec.exit_layer else _VERSION,
        "target": {"name": target.name, "fingerprint": fingerprint(target), "lineage": lineage(target)},
        **dataclasses.asdict(head.spec),
        "training": training,
    }
    write_tensors(folder / WEIGHTS, tensors, {"sha256": _checksum(tensors)})
    write_atomically(folder / CONFIG, (json.dumps(config, indent=2) + "\n").encode())


def read_head(source: Checkpoint, target: Checkpoint, target_spec: ModelSpec) -> Head:
    """Refuses a head of another version or another target, and a damaged one."""
    name = f"The head {source.name}"
    config = Fields(source.config, f"the {CONFIG} of {source.name}")
    if (version := config.integer("version")) > _EXIT_VERSION:
        raise ModelError(
            f"{name} is in version {version} of the format, but this Forerun reads up to {_EXIT_VERSION}. "
            "Upgrade Forerun, or make a new head with `forerun train`."
        )
    _check_target(name, config.section("target"), target)
    spec = _read_spec(config, target_spec)
    source.fetch_weights()
    try:
        with safe_open(source.source.folder / WEIGHTS, "pt") as file:
            checksum = (file.metadata() or {}).get("sha256")
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{name} is truncated or damaged ({error}). {_WAY_OUT}") from error
    if checksum != _checksum(tensors):
        raise ModelError(f"{name} is damaged: its weights do not match their checksum. {_WAY_OUT}")
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    if spec.blocks > len(shapes) or shapes != spec.matrices | spec.vectors | {VOCABULARY: (spec.vocabulary,)}:
        raise ModelError(f"{name} is damaged: its tensors are not those that its {CONFIG} calls for. {_WAY_OUT}")
    if not 0 <= tensors[VOCABULARY].min() <= tensors[VOCABULARY].max() < target_spec.vocab_size:
        raise ModelError(f"{name} is damaged: it lists tokens that {target.name} lacks. {_WAY_OUT}")
    return Head(spec, tensors)


def _check_target(name: str, trained_for: Fields, target: Checkpoint) -> None:
    if trained_for.get("fingerprint") == fingerprint(target):
        return
    original = trained_for.get("name")
    if target.is_converted and trained_for.get("lineage") is None:
        logger.warning(
            "%s is too old to tell whether %s was made from %r. If it was not, the head will gain no speed.",
            *(name, target.name, original),
        )
    elif not target.is_converted or trained_for.get("lineage") != lineage(target):
        raise ModelError(
            f"{name} was trained for {original!r}, whose weights are not those of {target.name}. "
            "Make one for this model with `forerun train`."
        )


def _read_spec(config: Fields, target: ModelSpec) -> HeadSpec:
    taps = config.get("taps")
    is_list = isinstance(taps, list) and all(type(tap) is int and tap > 0 for tap in taps)
    if not is_list or taps != sorted(set(taps)) or taps[-1:] != [target.layers]:
        raise config.invalid("taps", f"a rising list of layers that ends with the target's last ({target.layers})")
    if config.integer("hidden_size") != target.hidden_size:
        raise config.invalid("hidden_size", f"the target's ({target.hidden_size})")
    sizes = {key: config.integer(key) for key in ("hidden_size", "width", "blocks", "vocabulary")}
    exit_layer = config.integer("exit_layer") if config.get("version") == _EXIT_VERSION else 0
    if exit_layer > min(taps[0], deepest_exit(target)):
        raise config.invalid("exit_layer", f"at most {min(taps[0], deepest_exit(target))} for this target")
    return HeadSpec(taps=tuple(taps), exit_layer=exit_layer, **sizes)


def _stored(name: str, tensor: Tensor, spec: HeadSpec) -> Tensor:
    dtype = torch.int32 if name == VOCABULARY else torch.float16 if name in spec.matrices else torch.float32
    return tensor.detach().to("cpu", dtype).contiguous()


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
