"""A model's files, in Hugging Face's layout or as GGUF, and the refusal of the formats that we cannot read."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from forerun.checkpoints.cache.tokenizer import cached_tokenizer, files_of_tokenizer
from forerun.checkpoints.gguf import files as gguf_files
from forerun.checkpoints.overrides import overridden
from forerun.checkpoints.quantized.scheme import Scheme, read_scheme
from forerun.checkpoints.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, USUAL_HUB, WEIGHTS, Hub, Source
from forerun.config import EngineConfig
from forerun.config.model_fields import Fields, read_json
from forerun.errors import ModelError
from forerun.text.tokenizer import VOCABULARIES, Tokenizer

if TYPE_CHECKING:
    from forerun.checkpoints.gguf.model import GgufModel
    from forerun.checkpoints.lora import LoraConfig

_SHAPES = Path(__file__).with_name("shapes")


@dataclass(frozen=True)
class Checkpoint:
    """Plain data, so that it can cross to another process. With an adapter, the config and weights are its base's."""

    name: str
    folder: Path
    """Holds the tokenizer and the chat template, unless a GGUF file does."""
    config: dict[str, Any]
    generation_config: dict[str, Any]
    eos_tokens: frozenset[int]
    source: Source
    weight_files: tuple[str, ...]
    adapter: "LoraConfig | None" = None
    dummy: bool = False
    """Its weights are random numbers, and it has no files for them."""
    gguf: "GgufModel | None" = None
    scheme: Scheme | None = None
    """How its safetensors are quantized, if they are."""
    other_tokenizer: Path | None = None
    """The folder of a tokenizer that was asked for in place of its own."""

    @classmethod
    def of(cls, config: EngineConfig) -> "Checkpoint":
        """The target, with all that the settings say about its files."""
        hub = Hub.of(config)
        opener = cls.open_dummy if config.load_format == "dummy" else cls.open
        checkpoint = opener(config.model, config.revision, hub=hub)
        if config.lora_path is not None:
            checkpoint = cls._open_adapter(Source.find(config.lora_path, hub=hub), onto=checkpoint)
        if config.hf_overrides:
            checkpoint = replace(checkpoint, config=overridden(checkpoint.config, config.hf_overrides))
            if "eos_token_id" in config.hf_overrides:
                configs = checkpoint.config, checkpoint.generation_config
                ends = frozenset().union(*(_eos_tokens(each, checkpoint.source) for each in configs))
                checkpoint = replace(checkpoint, eos_tokens=ends)
        if config.tokenizer in (None, config.model) and config.tokenizer_revision in (None, config.revision):
            return checkpoint
        name = config.tokenizer or config.model
        source = Source.find(name, config.tokenizer_revision, None, _has_tokenizer, hub)
        return replace(checkpoint, other_tokenizer=source.folder)

    @classmethod
    def open(
        cls, model: str | Path, revision: str | None = None, patience: float | None = None, hub: Hub = USUAL_HUB
    ) -> "Checkpoint":
        """Resolve a hub id, a folder or a GGUF file. Gives a silent hub `patience` seconds.

        It fetches only small files, except that a GGUF file holds its own config.
        """
        if named := gguf_files.find_named(str(model), revision, patience, hub):
            return cls._open_gguf(str(model), *named)
        source = Source.find(str(model), revision, patience, hub=hub)
        if source.files & {WEIGHTS, INDEX}:
            return cls._open_model(source)
        if ADAPTER_CONFIG in source.files:
            return cls._open_adapter(source)
        if gguf_files.models_in(source.files):
            return cls._open_gguf(source.name, source, gguf_files.choose(source, None))
        return cls._open_model(source)

    @classmethod
    def open_dummy(cls, model: str, revision: str | None = None, hub: Hub = USUAL_HUB) -> "Checkpoint":
        """A model's config alone, or a built-in shape. Without a tokenizer of its own, its tokens are bytes."""
        built_in = model in (path.parent.name for path in _SHAPES.glob(f"*/{CONFIG}"))
        if gguf_files.find_named(model, revision, None, hub):
            raise _no_shape(model)
        source = Source.find(str(_SHAPES / model) if built_in else model, revision, hub=hub)
        if CONFIG not in source.files:
            raise ModelError(f"{model} has no {CONFIG}, from which load_format 'dummy' takes the shape.")
        folder = source.folder if source.files.intersection(VOCABULARIES) else _SHAPES / "tokenizer"
        config = read_json(source.folder / CONFIG)
        if read_scheme(config, source):
            raise _no_shape(model)
        return cls(model, folder, config, {}, _eos_tokens(config, source), source, (), dummy=True)

    @property
    def config_origin(self) -> str:
        """Names the config in messages."""
        return f"the config that {self.name} gives" if self.gguf else f"the {CONFIG} of {self.source.name}"

    @property
    def is_local(self) -> bool:
        """Whether it was named by a path."""
        return not (self.adapter.source if self.adapter else self.source).on_hub

    @property
    def is_converted(self) -> bool:
        """Whether another program made it from a model that was trained, by quantizing or rewriting its tensors."""
        return self.gguf is not None or self.scheme is not None

    @property
    def weight_paths(self) -> list[Path]:
        """The adapter's file too. They are there after `fetch_weights`."""
        paths = [self.source.folder / file for file in self.weight_files]
        return [*paths, self.adapter.source.folder / ADAPTER_WEIGHTS] if self.adapter else paths

    def load_tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        if self.gguf and not self.other_tokenizer:
            return cached_tokenizer(self.gguf.load_tokenizer, [self.gguf.path], chat_template)
        folder = self.other_tokenizer or self.folder
        return cached_tokenizer(folder, files_of_tokenizer(folder), chat_template)

    def fetch_weights(self) -> None:
        """Download, with progress, the weights that are not here yet."""
        if self.adapter is not None:
            self.adapter.source.fetch([ADAPTER_WEIGHTS])
        self.source.fetch(self.weight_files)

    @classmethod
    def _open_model(cls, source: Source) -> "Checkpoint":
        if CONFIG not in source.files:
            raise _format_refusal(source, CONFIG)
        config = read_json(source.folder / CONFIG)
        scheme = read_scheme(config, source)
        generation_config = _read_generation_config(source)
        eos_tokens = _eos_tokens(config, source) | _eos_tokens(generation_config, source)
        files = _list_weight_files(source)
        return cls(source.name, source.folder, config, generation_config, eos_tokens, source, files, scheme=scheme)

    @classmethod
    def _open_gguf(cls, name: str, source: Source, files: tuple[str, ...]) -> "Checkpoint":
        from forerun.checkpoints.gguf.model import GgufModel  # other starts should not wait for the gguf package

        gguf = GgufModel.open(name, source, files)
        return cls(name, source.folder, gguf.config, gguf.generation_config, gguf.eos_tokens, source, files, gguf=gguf)

    @classmethod
    def _open_adapter(cls, source: Source, onto: "Checkpoint | None" = None) -> "Checkpoint":
        """`onto` takes the place of the base that the adapter names."""
        # It imports torch, which the refusal of a missing or unreadable model should not wait for.
        from forerun.checkpoints.lora import LoraConfig

        if ADAPTER_CONFIG not in source.files:
            raise ModelError(f"{source.name} is no LoRA adapter: it has no {ADAPTER_CONFIG}.")
        if onto and (onto.is_converted or onto.adapter or onto.dummy):
            raise ModelError(f"The adapter {source.name} needs a model of 16 or 32 bits, which {onto.name} is not.")
        adapter = LoraConfig.read(source, onto.source if onto else None)
        if ADAPTER_WEIGHTS not in source.files:
            raise _format_refusal(source, ADAPTER_WEIGHTS)
        try:
            base = onto or cls._open_model(Source.find(adapter.base, adapter.revision, source.patience, hub=source.hub))
            if base.scheme:
                raise ModelError(f"{base.name} is quantized. Name the 16-bit model that it was made from.")
        except ModelError as error:
            raise ModelError(
                f"{source.name} is a LoRA adapter whose base (base_model_name_or_path in its {ADAPTER_CONFIG}) "
                f"cannot be used. {error}"
            ) from error
        generation_config = _read_generation_config(source)
        return replace(
            base,
            name=source.name,
            folder=source.folder if source.files.intersection(VOCABULARIES) else base.folder,
            generation_config=base.generation_config | generation_config,
            eos_tokens=base.eos_tokens | _eos_tokens(generation_config, source),
            adapter=adapter,
        )


def _has_tokenizer(files: frozenset[str]) -> bool:
    return "tokenizer_config.json" in files and not files.isdisjoint(VOCABULARIES)


def _read_generation_config(source: Source) -> dict[str, Any]:
    path = source.folder / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def _eos_tokens(config: dict[str, Any], source: Source) -> frozenset[int]:
    fields = Fields(config, f"the configs of {source.name}")
    value = fields.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise fields.invalid("eos_token_id", "a token id or a list of them")
    own = frozenset(token for token in tokens if token >= 0)  # some configs write -1 for none
    return own | _eos_tokens(fields.section("text_config").values, source) if fields.get("text_config") else own


def _list_weight_files(source: Source) -> tuple[str, ...]:
    if WEIGHTS in source.files:
        return (WEIGHTS,)
    if INDEX not in source.files:
        raise _format_refusal(source, f"{WEIGHTS} or {INDEX}")
    index = Fields(read_json(source.folder / INDEX), f"the {INDEX} of {source.name}")
    files = index.section("weight_map").values.values()
    if not files or not all(map(_is_inner_path, files)):
        raise ModelError(f"{index.origin} does not map tensors to files in its folder. Download the model again.")
    return tuple(sorted(set(files)))


def _is_inner_path(file: object) -> bool:
    return isinstance(file, str) and not file.startswith("/") and ".." not in PurePosixPath(file).parts


def _no_shape(model: str) -> ModelError:
    return ModelError(
        f"Random weights and estimates cannot have the formats of {model}. "
        "Give the 16-bit model that it was made from, with quantization 'int8' or 'int4'."
    )


def _format_refusal(source: Source, needed: str) -> ModelError:
    suffixes = {PurePosixPath(file).suffix.lower() for file in source.files - {"training_args.bin"}}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        return ModelError(f"{source.name} has no {needed}, and its GGUF files cannot stand in for that.")
    if suffixes & {".bin", ".pt", ".pth", ".ckpt"} and ".safetensors" not in suffixes:
        return ModelError(
            f"{source.name} has only pickle weights, which Forerun does not load because they can run code. "
            "If you trust them, load the model with transformers and write safetensors with save_pretrained(). "
            "For an EAGLE-3 drafter, which transformers would damage, give its tensors to safetensors' save_file()."
        )
    return ModelError(
        f"{source.name} has no {needed}. Give a model in Hugging Face's layout, as save_pretrained() writes it."
    )
