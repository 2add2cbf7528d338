"""Which GGUF files a model's name stands for. It needs neither torch nor the gguf package."""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from forerun.checkpoints.gguf import ollama
from forerun.checkpoints.source import Hub, Source
from forerun.errors import ModelError

logger = logging.getLogger(__name__)

_DEFAULT_LABEL = "Q4_K_M"
_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_LABELLED = re.compile(r"(?P<place>.+):(?P<label>[\w.][\w./-]*)")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf", re.IGNORECASE)
_DRAFTER = re.compile(r"dflash|dspark|eagle-?3|gemma.?4.*assistant|(^|/)mtp[-/]", re.IGNORECASE)


def find_named(
    name: str, revision: str | None, patience: float | None, hub: Hub
) -> tuple[Source, tuple[str, ...]] | None:
    """The files of `model.gguf`, `repo:LABEL`, `folder:LABEL` or `ollama:NAME:TAG`. None for any other name."""
    if name.startswith(ollama.PREFIX):
        return _file(name, ollama.find_weights(name), revision, hub)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return None
    if not os.path.exists(path) and (labelled := _LABELLED.fullmatch(name)):
        label = None if labelled["label"] == "latest" else labelled["label"]  # Ollama's name for the default
        source = Source.find(labelled["place"], revision, patience, lambda files: _is_whole(files, label), hub)
        return source, choose(source, label)
    if not (name.lower().endswith(".gguf") or _begins_as_gguf(path)):
        return None
    if not os.path.isfile(path):
        raise ModelError(f"There is no file {name}. Check the path; for a file on the hub, give 'owner/name:LABEL'.")
    return _file(name, path, revision, hub)


def _file(name: str, path: Path, revision: str | None, hub: Hub) -> tuple[Source, tuple[str, ...]]:
    if revision is not None:
        raise ModelError(f"{name} is a file, which has no revisions. Leave out revision={revision!r}.")
    parts = _parts(path.name)
    return Source(name, path.parent.resolve(), frozenset(parts), hub=hub), parts


def models_in(files: Collection[str]) -> list[str]:
    """The first file of each model or drafter, shortest name first."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    firsts = {_parts(file)[0] for file in ggufs if not _NOT_A_MODEL.search(PurePosixPath(file).name)}
    return sorted(firsts, key=lambda file: (len(file), file))


def choose(source: Source, label: str | None) -> tuple[str, ...]:
    """The files of the model with this label. Without one, those of the only model or else of the usual label."""
    listed = models_in(source.files)
    models = _meant(listed, label or "") or listed  # a drafter's own repository needs only the usual labels
    chosen = models if label is None and len(models) == 1 else with_label(models, label or _DEFAULT_LABEL)
    if not chosen:
        way_out = f"Give one of these after a colon: {', '.join(listed)}." if listed else "It has no GGUF model at all."
        raise ModelError(f"{source.name} has no GGUF file with the label {label or _DEFAULT_LABEL}. {way_out}")
    if len(chosen) > 1 or (label is None and len(models) > 1):
        logger.info("Of the GGUF files in %s, %s is loaded. Name another after a colon.", source.name, chosen[0])
    parts = _parts(chosen[0])
    if missing := [part for part in parts if part not in source.files]:
        raise ModelError(f"{source.name} is incomplete: {missing[0]} is missing. Download or copy the model again.")
    return parts


def with_missing_parts(files: Collection[str]) -> frozenset[str]:
    """These files, and those that an interrupted download of a split model has yet to bring."""
    return frozenset(part for file in files for part in _parts(file))


def _meant(models: list[str], label: str) -> list[str]:
    """The drafters that lie beside a model are chosen only by a label that names a drafter."""
    return models if _DRAFTER.search(label) else [model for model in models if not _DRAFTER.search(model)]


def with_label(models: list[str], label: str) -> list[str]:
    """A label is the end of a file's name, or all of it."""
    ending = re.compile(rf"(^|[-._/]){re.escape(label)}((-\d{{5}}-of-\d{{5}})?\.gguf)?$", re.IGNORECASE)
    return [model for model in models if ending.search(model)]


def _is_whole(files: Collection[str], label: str | None) -> bool:
    """Whether the cache has the model. UD-Q4_K_M ends as Q4_K_M does, but the hub may have the plain one too."""
    label = label or _DEFAULT_LABEL
    models = with_label(_meant(models_in(files), label), label)
    chosen = [model for model in models if f"ud-{label.lower()}" not in model.lower()]
    return bool(chosen) and all(part in files for part in _parts(chosen[0]))


def _parts(file: str) -> tuple[str, ...]:
    """All parts of the model that `file` is one of."""
    part = _PART.fullmatch(file)
    if not part or not int(part["count"]):
        return (file,)
    stem, count, suffix = part.groups()
    return tuple(f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1))


def _begins_as_gguf(path: Path) -> bool:
    """Some programs keep their models under names with no suffix."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"
