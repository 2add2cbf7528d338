"""Finds a model that Ollama has stored on this disk, by the name `ollama:NAME:TAG`. Ollama's files are only read."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from forerun.config.model_fields import Fields, read_json
from forerun.errors import ModelError

logger = logging.getLogger(__name__)

PREFIX = "ollama:"

_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's own, and that of the service on Linux
_USUAL_PLACE = ("registry.ollama.ai", "library")
_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_SAMPLING |= {"repeat_penalty": "repetition_penalty"}
_MARKER = re.compile(r"<.+>|\[.+\]")
_PROMPTS = {"system": "system prompt", "messages": "messages"}


def find_weights(name: str) -> Path:
    """`name` is the prefix and `[[HOST/]NAMESPACE/]NAME[:TAG]`, in any case."""
    layers = _read_layers(_find_manifest(name))
    if "adapter" in layers:
        raise ModelError(f"{name} has an adapter, which Forerun cannot apply to a GGUF file. Merge it into its base.")
    if len(layers.get("model", [])) != 1:
        raise ModelError(
            f"{name} does not have its weights in one GGUF file: it may run in Ollama's cloud, or on MLX. "
            "Choose another tag."
        )
    (path,) = layers["model"]
    if not os.path.isfile(path):
        raise ModelError(f"{name} is incomplete: {path} is missing. Fetch it again with `ollama pull`.")
    return path


def read_generation_config(name: str) -> dict[str, Any]:
    """Its defaults for sampling, and none if the name is not Ollama's. One warning names what else the model sets."""
    layers = _read_layers(_find_manifest(name)) if name.startswith(PREFIX) else {}
    parameters = {key: value for path in layers.get("params", []) for key, value in read_json(path).items()}
    unused = [what for kind, what in _PROMPTS.items() if kind in layers]
    unused += sorted(parameters.keys() - _SAMPLING.keys() - {"stop"})
    stops = parameters.get("stop") or []  # most only repeat the template's markers
    unused += [
        f"stop {each!r}" for each in (stops if isinstance(stops, list) else [stops]) if not _MARKER.fullmatch(str(each))
    ]
    if unused:
        logger.warning("Forerun does not apply these parts of %s: %s.", name, ", ".join(unused))
    return {field: parameters[key] for key, field in _SAMPLING.items() if key in parameters}


def _find_manifest(name: str) -> Path:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip("\"' ")
    folders = [Path(os.path.expanduser(folder)) for folder in ([chosen] if chosen else _FOLDERS)]
    stored = {_short_name(*path.parts[-4:]): path for folder in reversed(folders) for path in _manifests_in(folder)}
    *place, model = name.removeprefix(PREFIX).split("/")
    model, _, tag = model.partition(":")
    wanted = _short_name(*_USUAL_PLACE[: max(2 - len(place), 0)], *place, model, tag or "latest")
    if wanted not in stored:
        raise ModelError(
            f"Ollama has no model {wanted} in {' or '.join(map(str, folders))}. "
            + (f"It has {', '.join(sorted(stored))}. " if stored else "")
            + "Fetch it with `ollama pull`, or set OLLAMA_MODELS to Ollama's folder of models."
        )
    return stored[wanted]


def _manifests_in(folder: Path) -> list[Path]:
    try:
        os.listdir(folder)  # glob passes over a folder that it may not read
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        logger.warning("Cannot read Ollama's folder %s: %s.", folder, error.strerror)
        return []
    return [path for path in folder.glob("manifests/*/*/*/[!.]*") if os.path.isfile(path)]


def _short_name(*parts: str) -> str:
    """As `ollama list` shows it."""
    *place, tag = parts
    host, namespace = _USUAL_PLACE
    return re.sub(f"^{re.escape(host)}/({namespace}/)?", "", f"{'/'.join(place)}:{tag}".lower())


def _read_layers(manifest: Path) -> dict[str, list[Path]]:
    fields = Fields(read_json(manifest), str(manifest))
    listed = fields.get("layers", [])
    if not isinstance(listed, list) or not all(isinstance(layer, dict) for layer in listed):
        raise fields.invalid("layers", "a list of objects")
    layers: dict[str, list[Path]] = {}
    for layer in listed:
        if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise Fields(layer, fields.origin).invalid("digest", "'sha256:' and 64 hexadecimal digits")
        kind = str(layer.get("mediaType")).removeprefix(_MEDIA_TYPE)
        layers.setdefault(kind, []).append(manifest.parents[4] / "blobs" / f"sha256-{digest[1]}")
    return layers
