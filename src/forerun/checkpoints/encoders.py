"""The files of sentence-transformers' encoders and cross-encoders.

That library builds whatever a model's configs name, and reads pickles. So it is given only a folder that has passed the
checks here.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from forerun.checkpoints.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, WEIGHTS, Hub, Source
from forerun.config import EngineConfig
from forerun.config.model_fields import read_json
from forerun.errors import ModelError, shown

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_CONFIGS = (CONFIG, _SETTINGS, "sentence_*_config.json", "tokenizer_config.json")
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.jinja")
_WEIGHTS = (WEIGHTS, INDEX, "model-*.safetensors")

_WITH_WEIGHTS = ("Transformer", "Dense", "LayerNorm")
_WITHOUT_WEIGHTS = ("Pooling", "Normalize", "Dropout", "LogitScore")
_ACTIVATION = re.compile(r"\w+|torch\.nn\.(modules\.(activation|linear)\.)?[A-Z]\w*")
_LOADS_MORE = re.compile(
    r"auto_map|_?configuration_files?|gguf_file|kernel_config|quantization_config"
    r"|tokenizer_name_or_path|transformers_weights"
)
_HARMLESS_ARGUMENTS = {"add_pooling_layer", "attn_implementation", "dtype", "torch_dtype", "trust_remote_code"}


@dataclass(frozen=True)
class EncoderFiles:
    folder: Path
    transformer: Path
    """The folder of the first module, which has the tokenizer and transformers' config."""
    parameters: int


def encoder_kind(config: EngineConfig) -> Literal["embed", "rerank"] | None:
    """What the model does, or None if it is no encoder. Only small files are fetched."""
    source = _find(config)
    if source is None:
        return None
    if _MODULES not in source.files:
        return "rerank" if _architecture(source).endswith("ForSequenceClassification") else None
    source.fetch_matching([_MODULES, _SETTINGS])
    settings = read_json(source.folder / _SETTINGS) if (source.folder / _SETTINGS).exists() else {}
    return "rerank" if settings.get("model_type") == "CrossEncoder" else "embed"


def fetch_encoder(config: EngineConfig) -> EncoderFiles:
    """Download what is missing of an encoder, and refuse one whose load would run its code or read a pickle."""
    source = _find(config)
    assert source is not None
    modules = _read_modules(source)
    source.fetch_matching([os.path.join(path, name) for path, _ in modules for name in (*_CONFIGS, *_VOCABULARIES)])
    for folder in {source.folder, *(source.folder / path for path, _ in modules)}:
        if (folder / ADAPTER_CONFIG).exists():
            raise ModelError(f"{source.name} is an adapter of an encoder. Merge it into its base, and serve that.")
        for file in (file for pattern in _CONFIGS for file in folder.glob(pattern)):
            for key in _unsafe_keys(read_json(file)):
                raise ModelError(
                    f"{source.name} sets {key} in {file.name}, which would load code or files that Forerun does not "
                    "run. Choose a model that needs only transformers' own classes."
                )
    weighted = [path for path, kind in modules if kind in _WITH_WEIGHTS]
    source.fetch_matching([os.path.join(path, name) for path in weighted for name in _WEIGHTS])
    parameters = sum(_count_parameters(source.folder / path, kind) for path, kind in modules if path in weighted)
    return EncoderFiles(source.folder, source.folder / modules[0][0], parameters)


def _find(config: EngineConfig) -> Source | None:
    """None for the names of GGUF files, adapters and shapes."""
    name = config.model
    is_gguf = not os.path.isdir(name) and (os.path.exists(name) or re.search(r"(?i)\.gguf$|:(?!//)", name))
    if is_gguf or config.load_format == "dummy":
        return None
    source = Source.find(name, config.revision, suffice=_has_weights, hub=Hub.of(config))
    if _MODULES not in source.files and re.fullmatch(r"\w+(?<!Head)Model|\w+ForMaskedLM", _architecture(source)):
        # transformers leaves an encoder in the cache without the file that says how it pools.
        source = Source.find(name, config.revision, suffice=lambda files: _MODULES in files, hub=Hub.of(config))
    return source


def _has_weights(files: frozenset[str]) -> bool:
    return bool(files & {WEIGHTS, INDEX, ADAPTER_WEIGHTS}) or any(file.lower().endswith(".gguf") for file in files)


def _architecture(source: Source) -> str:
    match read_json(source.folder / CONFIG) if (source.folder / CONFIG).exists() else None:
        case {"architectures": [str(name), *_]}:
            return name
    return ""


def _read_modules(source: Source) -> list[tuple[str, str]]:
    """Each module's folder and class."""
    if _MODULES not in source.files:
        return [("", "Transformer")]
    source.fetch_matching([_MODULES])
    try:
        listed = [
            (str(each["path"]), str(each["type"])) for each in json.loads((source.folder / _MODULES).read_bytes())
        ]
        first = listed[0][1]
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(f"The {_MODULES} of {source.name} is damaged ({error!r}). Download it again.") from None
    known = "|".join((*_WITH_WEIGHTS, *_WITHOUT_WEIGHTS))
    for path, kind in listed:
        if not re.fullmatch(rf"sentence_transformers\.(\w+\.)*({known})", kind) or not first.endswith("Transformer"):
            raise ModelError(
                f"{source.name} has the module {kind[:200]!r}. Forerun runs only sentence-transformers' own "
                f"{known.replace('|', ', ')}, with the Transformer first."
            )
        if not re.fullmatch(r"(\w[\w.-]*)?", path):
            raise ModelError(f"The {_MODULES} of {source.name} names {shown(path)}, which is not one of its folders.")
    return [(path, kind.rpartition(".")[2]) for path, kind in listed]


def _unsafe_keys(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if not value or key in ("label2id", "added_tokens_decoder"):
            continue
        if key in ("model_args", "model_kwargs"):
            yield from (f"{key}.{name}" for name in value if name not in _HARMLESS_ARGUMENTS)
        is_hub_kernel = "_implementation" in key and "/" in str(value)
        is_import = key.endswith(("activation_fn", "activation_function")) and not _ACTIVATION.fullmatch(str(value))
        if is_hub_kernel or is_import or _LOADS_MORE.fullmatch(key):
            yield key
        elif isinstance(value, dict):
            yield from _unsafe_keys(value)


def _count_parameters(folder: Path, kind: str) -> int:
    """Also finds out that the weights are whole, and all in safetensors files."""
    names = {WEIGHTS}
    if kind == "Transformer" and not (folder / WEIGHTS).exists() and (folder / INDEX).exists():
        names = set(map(str, read_json(folder / INDEX).get("weight_map", {}).values()))
    count = 0
    for name in names:
        if not (name.endswith(".safetensors") and (folder / name).is_file()):
            raise ModelError(
                f"{folder} has no {WEIGHTS}. Forerun never loads a pickle such as pytorch_model.bin, since that can "
                "run code. Convert the weights to safetensors."
            )
        try:
            with safe_open(folder / name, "numpy") as file:
                count += sum(math.prod(file.get_slice(tensor).get_shape()) for tensor in file.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise ModelError(f"{folder / name} is damaged ({error}). Download or copy it again.") from None
    return count
