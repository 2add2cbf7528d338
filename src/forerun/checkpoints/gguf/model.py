"""A model in one GGUF file or in several, before its weights are read."""

import logging
import math
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.checkpoints.gguf import ollama, tokenizer
from forerun.checkpoints.gguf.header import (
    ARCHITECTURE,
    MOST_HEADER_BYTES,
    GgufTensor,
    Header,
    damaged,
    peek_header,
    read_header,
)
from forerun.checkpoints.source import Source
from forerun.config.model_fields import Fields
from forerun.errors import ModelError

if TYPE_CHECKING:
    from forerun.families.gguf import Blob, Gguf

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GgufModel:
    name: str
    path: Path
    """The first file, which holds the metadata."""
    architecture: str
    config: dict[str, Any]
    generation_config: dict[str, Any]
    eos_tokens: frozenset[int]
    tensors: dict[str, GgufTensor]

    @classmethod
    def open(cls, name: str, source: Source, files: Sequence[str]) -> "GgufModel":
        """Fetch the files if need be. Their headers come first, so that what those rule out is not downloaded."""
        paths = [source.folder / file for file in files]
        if source.on_hub and not all(path.is_file() for path in paths) and (early := _peeked(source, files)):
            cls._described(name, [Path(source.name, file) for file in files], early)
        source.fetch(files)
        model, metadata = cls._described(name, paths, [read_header(path) for path in paths])
        _warn_of_widening(name, model.tensors.values())
        tokenizer.warn_of_differences(metadata)
        return model

    @classmethod
    def _described(cls, name: str, paths: Sequence[Path], headers: Sequence[Header]) -> tuple["GgufModel", Fields]:
        """With its metadata."""
        tensors = _joined(paths, headers)
        from forerun.checkpoints.gguf import config  # it imports torch, which a damaged file's refusal should not await

        config.check_architecture(name, headers[0].metadata.get(ARCHITECTURE))
        metadata, tensors, blob = _translated(paths[0], headers[0].metadata, tensors)
        architecture = metadata.get(ARCHITECTURE)
        _widened(tensors.values())
        model = cls(
            name,
            paths[0],
            architecture,
            config.read_config(name, architecture, metadata, tensors, blob),
            config.read_generation_config(metadata) | ollama.read_generation_config(name),
            tokenizer.read_end_tokens(metadata),
            tensors,
        )
        return model, metadata

    @property
    def declared(self) -> "Gguf":
        """What its family says about such files."""
        from forerun.checkpoints.gguf.drafters import DRAFTERS
        from forerun.families import FAMILIES

        return DRAFTERS.get(kind := self.config["model_type"]) or FAMILIES[kind].gguf

    def load_tokenizer(self) -> Any:
        """A transformers tokenizer."""
        return tokenizer.build_tokenizer(self.read_metadata())

    def read_metadata(self) -> Fields:
        """It is read again, so that this object need not hold the vocabulary."""
        metadata, tensors = read_header(self.path)
        return _translated(self.path, metadata, {tensor.name: tensor for tensor in tensors})[0]


def _peeked(source: Source, files: Sequence[str]) -> list[Header] | None:
    headers = []
    for file in files:
        with closing(source.peek(file, MOST_HEADER_BYTES)) as pieces:
            if not (header := peek_header(pieces, Path(source.name, file))):
                return None
        headers.append(header)
    return headers


def _translated(
    path: Path, metadata: dict[str, Any], tensors: dict[str, GgufTensor]
) -> tuple[Fields, dict[str, GgufTensor], "Blob"]:
    from forerun.checkpoints.gguf.blobs import translate

    metadata, tensors, blob = translate(metadata, tensors)
    return Fields(tokenizer.mended(metadata), f"the header of {path}"), tensors, blob


def _widened(tensors: Collection[GgufTensor]) -> list[GgufTensor]:
    """Those whose type does not stay packed. Refuses a type that cannot be read."""
    from forerun.checkpoints.gguf import blocks  # it imports torch, which a damaged file's refusal should not wait for
    from forerun.checkpoints.gguf.drafters import TOKEN_MAP

    tensors = [each for each in tensors if each.name != TOKEN_MAP]
    rare = [each for each in tensors if each.type not in blocks.FLOATS and not blocks.block_format(each.type)]
    for kind, tensor in {tensor.type: tensor for tensor in rare}.items():
        if not blocks.is_readable(kind):
            raise ModelError(
                f"The tensor {tensor.name} in {tensor.path} has the type {kind.name}, which Forerun cannot read. "
                "Choose another quantization of the model, such as Q4_K_M."
            )
    return rare


def _warn_of_widening(name: str, tensors: Collection[GgufTensor]) -> None:
    if rare := _widened(tensors):
        logger.warning(
            "%s has weights in %s, which Forerun widens as it loads. Their %.2f GB become %.2f GB at 16 bits, and "
            "take as much longer to read. A Q4_K_M or IQ4_XS file keeps its size.",
            name,
            " and ".join(dict.fromkeys(tensor.type.name for tensor in rare)),
            sum(tensor.end - tensor.start for tensor in rare) / 1e9,
            sum(2 * math.prod(tensor.shape) for tensor in rare) / 1e9,
        )


def _joined(paths: Sequence[Path], headers: Sequence[Header]) -> dict[str, GgufTensor]:
    tensors: dict[str, GgufTensor] = {}
    for number, (path, (metadata, own)) in enumerate(zip(paths, headers, strict=True)):
        keys = Fields(metadata, f"the header of {path}")
        place, count = keys.integer("split.no", 0, least=0), keys.integer("split.count", 1, least=0) or 1
        if (place, count) != (number, len(paths)):
            raise ModelError(
                f"{path} is part {place + 1} of {count}, but its name says {number + 1} of {len(paths)}. "
                "Keep all parts in one folder, under the names that they came with."
            )
        for tensor in own:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(path, f"the tensor {tensor.name} is there twice")
    if (expected := headers[0].metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise damaged(paths[0], f"its parts hold {len(tensors)} tensors, and should hold {expected}")
    return tensors
