"""Models that embed or rerank. They write nothing that could be guessed, so sentence-transformers runs them."""

import importlib.util
import logging
import threading
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np

from forerun.checkpoints.encoders import EncoderFiles, encoder_kind, fetch_encoder
from forerun.config import EngineConfig
from forerun.config.model_fields import read_json
from forerun.config.room import Room
from forerun.errors import InputError, ModelError
from forerun.server.metrics import ModelMetrics
from forerun.server.models.base import Model
from forerun.server.settings import ModelConfig

logger = logging.getLogger(__name__)

Input = str | tuple[str, str]
"""A text to embed, or a query and a document to score."""

BATCH_TOKENS = 2048
"""The most tokens in one pass, padding included, unless a single input has more."""

_SETTINGS = ("model", "revision", "hf_token", "download_dir", "device", "backend", "threads", "max_model_len")
_loading = threading.Lock()
"""transformers patches PyTorch while it loads, and two loads at once would leave the patches in place."""


class Encoder(Model):
    """Its tokenizer keeps state between calls, so call every method but `close` on its `thread`."""

    libraries = ("sentence_transformers",)
    _CLASS: ClassVar[str]

    def __init__(self, config: ModelConfig, metrics: ModelMetrics, room: Room) -> None:
        super().__init__(config, metrics, room)
        settings = config.engine
        _require_library(settings)
        from forerun.ops.threads import available_threads
        from forerun.ops.torch_threads import set_own_torch_threads

        files = fetch_encoder(settings)
        room.reserve(_peak_bytes(files, settings.max_model_len))
        threads = settings.threads or available_threads()
        self.thread = ThreadPoolExecutor(1, "forerun-encoder", set_own_torch_threads, (threads,))
        try:
            self._model = self.thread.submit(self._load, files, settings).result()
            # The setting is only a bound, since it is often given for all models, and meant for those that write.
            longest = _longest_input(self._model)
            self.max_model_len = min(settings.max_model_len or longest, longest)
        except BaseException:
            self.thread.shutdown()
            raise
        logger.info("%s %s, of up to %s tokens.", self.name, self.purpose.partition(",")[0], f"{self.max_model_len:,}")
        usual = EngineConfig(model=settings.model).without_secrets()
        given = (name for name, value in settings.without_secrets().items() if value != usual[name])
        if unused := [name for name in given if name not in _SETTINGS]:
            logger.warning("%s is an encoder, which runs in float32 and takes no %s.", self.name, ", ".join(unused))

    @classmethod
    def claims(cls, config: EngineConfig) -> bool:
        return encoder_kind(config) == cls.kind

    @classmethod
    def prepare(cls, config: EngineConfig) -> object:
        _require_library(config)
        return super().prepare(config)

    def close(self) -> None:
        self.thread.shutdown()
        del self._model

    def count_tokens(self, inputs: Sequence[Input], cut_at: int | None) -> list[int]:
        """Those that the model would read, with its special tokens and its default prompt."""
        prompt = self._model.prompts.get(self._model.default_prompt_name)
        features = (self._model.preprocess([each], prompt=prompt, **_tokenizing(cut_at)) for each in inputs)
        return [each["input_ids"].numel() for each in features]

    @abstractmethod
    def compute(self, inputs: Sequence[Input], cut_at: int | None) -> np.ndarray:
        """One pass, with a row for each input."""

    def _load(self, files: EncoderFiles, settings: EngineConfig) -> Any:
        import sentence_transformers
        from transformers.utils.logging import set_tqdm_hook

        from forerun.ops.devices import device_for

        device = str(device_for(settings.backend, settings.device))
        options = {"dtype": "float32", "use_safetensors": True}
        with _loading:
            hook = set_tqdm_hook(lambda make, arguments, given: make(*arguments, **given | {"disable": True}))
            try:
                make = getattr(sentence_transformers, self._CLASS)
                model = make(str(files.folder), device=device, local_files_only=True, model_kwargs=options)
            except Exception as error:  # The library lets through those of everything that it builds.
                raise ModelError(f"sentence-transformers cannot load {settings.model}: {error}") from error
            finally:
                set_tqdm_hook(hook)
        # transformers fills absent weights at random. Many encoders come without BERT's pooler, which they do not use.
        if sum(each.numel() for name, each in model.named_parameters() if ".pooler." not in name) > files.parameters:
            raise ModelError(f"{settings.model} has fewer weights than its config needs. Download or copy it again.")
        return model


class EmbeddingModel(Encoder):
    kind, purpose = "embed", "embeds texts, at /v1/embeddings"
    _CLASS = "SentenceTransformer"

    def compute(self, inputs: Sequence[Input], cut_at: int | None) -> np.ndarray:
        return self._model.encode(list(inputs), batch_size=len(inputs), show_progress_bar=False, **_tokenizing(cut_at))

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions and dimensions > (most := self._model.get_embedding_dimension()):
            message = f"dimensions is {dimensions:,}, but this model's vectors have only {most:,}. Leave it out."
            raise InputError(message, param="dimensions")

    def shorten(self, vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
        """Their first components, at unit length again if the model normalizes."""
        kept = vectors[:, :dimensions]
        if dimensions and type(self._model[-1]).__name__ == "Normalize":
            return kept / np.linalg.norm(kept, axis=1, keepdims=True).clip(1e-12)
        return kept


class Reranker(Encoder):
    kind, purpose = "rerank", "ranks documents, at /v1/rerank"
    _CLASS = "CrossEncoder"

    def compute(self, inputs: Sequence[Input], cut_at: int | None) -> np.ndarray:
        return self._model.predict(list(inputs), batch_size=len(inputs), show_progress_bar=False, **_tokenizing(cut_at))

    def first_tokens(self, text: str, count: int) -> str:
        count = min(count, self.max_model_len)
        cut = {"truncation": True, "max_length": count, "add_special_tokens": False, "return_offsets_mapping": True}
        offsets = self._model.tokenizer(text, **cut)["offset_mapping"]
        return text[: offsets[-1][1]] if len(offsets) == count else text

    def _load(self, files: EncoderFiles, settings: EngineConfig) -> Any:
        model = super()._load(files, settings)
        if model.num_labels != 1:
            raise ModelError(
                f"{settings.model} sorts texts into {model.num_labels} classes. A reranker gives one score."
            )
        return model


def _require_library(settings: EngineConfig) -> None:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise ModelError(
            f"{settings.model} is an encoder, and needs the package sentence-transformers. "
            'Install it from Forerun\'s folder with: pip install ".[embeddings]"'
        )


def _tokenizing(cut_at: int | None) -> dict[str, Any]:
    """By itself the library cuts every text that is too long, without a word."""
    text = {"truncation": "longest_first", "max_length": cut_at} if cut_at else {"truncation": False, "verbose": False}
    return {"processing_kwargs": {"text": text}}


def _longest_input(model: Any) -> int:
    """RoBERTa and its like number their positions from the padding token's id, and so have fewer than they say."""
    positions = getattr(getattr(model[0].model.base_model, "embeddings", None), "position_embeddings", None)
    if positions is None:
        return model.max_seq_length
    first = 0 if positions.padding_idx is None else positions.padding_idx + 1
    return min(model.max_seq_length, positions.num_embeddings - first)


def _peak_bytes(files: EncoderFiles, max_model_len: int | None) -> int:
    """The weights in float32 beside a stored copy in 16 bits, the tokenizer, and a layer of the largest pass."""
    config = read_json(files.transformer / "config.json")
    width, heads = config.get("hidden_size") or 1024, config.get("num_attention_heads") or 16
    length = min(filter(None, (max_model_len, config.get("max_position_embeddings"))), default=512)
    # An MLP four times as wide, before and after its activation, and the rest make about 16 values for each of the
    # width. Only older models, whose texts have 512 tokens, hold a head's attention scores, three times over.
    per_token = 16 * width + 3 * heads * min(length, 512)
    vocabulary = sum(file.stat().st_size for file in files.transformer.glob("tokenizer.json"))
    return 6 * files.parameters + 30 * vocabulary + 4 * per_token * max(length, BATCH_TOKENS)
