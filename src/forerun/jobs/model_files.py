"""Notices a model whose files were overwritten under the same name."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from forerun.config import EngineConfig
from forerun.text.tokenizer import VOCABULARIES

_OF_THE_TOKENIZER = (*VOCABULARIES, "merges.txt", "tokenizer_config.json", "chat_template.jinja")


class ModelFiles(NamedTuple):
    """Hashes of every byte, since a fine-tune may change a single row of one tensor."""

    weights: str
    adapter: str
    config: str
    """Of the configs and the tokenizer."""

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        """It fetches the weights if they are not here."""
        from forerun.checkpoints.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS  # they import torch
        from forerun.checkpoints.speculators import open_target

        _, checkpoint = open_target(config)
        checkpoint.fetch_weights()
        weights = [checkpoint.source.folder / name for name in checkpoint.weight_files]
        adapter = checkpoint.adapter
        adapters = [adapter.source.folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)] if adapter else []
        folder = checkpoint.other_tokenizer or checkpoint.folder
        tokenizer = [folder / name for name in _OF_THE_TOKENIZER if (folder / name).is_file()]
        # A GGUF file holds its own config, which a later release may read into other words.
        configs = [] if checkpoint.gguf else [checkpoint.config, checkpoint.generation_config]
        return cls(_hash(weights), _hash(adapters), _hash(tokenizer, json.dumps(configs, sort_keys=True)))


def _hash(paths: Iterable[Path], text: str = "") -> str:
    running = xxhash.xxh3_64(text.encode())
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: running)
    return running.hexdigest()[:8]
