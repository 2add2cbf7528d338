"""A tokenizer as an entry of the cache. transformers takes seconds to find a tokenizer's class, and to build it."""

import hashlib
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import tokenizers

from forerun.checkpoints.cache.file import Entry
from forerun.checkpoints.cache.folder import CacheFolder
from forerun.checkpoints.cache.keys import key_of
from forerun.checkpoints.cache.origin import Origin
from forerun.text.tokenizer import Conventions, Tokenizer

_LIBRARIES = ("transformers", "tokenizers")

_in_use: WeakValueDictionary[bytes | str, Tokenizer] = WeakValueDictionary()
"""By their key, for a model that is loaded again. And by the hash of their saved form, since a draft model's is often
its target's. Neither need be parsed again."""


def cached_tokenizer(origin: Path | Callable[[], Any], files: Sequence[Path], chat_template: str | None) -> Tokenizer:
    """`files` are all that `origin` may read."""
    folder, key = CacheFolder(), key_of(files, "tokenizer", *map(version, _LIBRARIES))
    if twin := _in_use.get(key):
        return Tokenizer(origin, chat_template, known=(twin.backend, twin.conventions))
    if entry := folder.find(key):
        saved = entry.arrays[0].tobytes()
        twin = _in_use.get(digest := hashlib.sha256(saved).digest())
        backend = twin.backend if twin else tokenizers.Tokenizer.from_buffer(saved)
        tokenizer = Tokenizer(origin, chat_template, known=(backend, Conventions(**entry.notes["conventions"])))
        _in_use.setdefault(digest, tokenizer)
    else:
        tokenizer = Tokenizer(origin, chat_template)
        if folder.limit and (text := _saved(tokenizer.backend)):
            made_from = Origin.of(origin if isinstance(origin, Path) else files[0], files, [], *_LIBRARIES)
            notes = {"origin": made_from, "conventions": tokenizer.conventions._asdict()}
            folder.keep(key, Entry(notes, [np.frombuffer(text.encode(), np.uint8)]))
    _in_use[key] = tokenizer
    return tokenizer


def files_of_tokenizer(folder: Path) -> list[Path]:
    """All that transformers might read there. Weights are left out, since they may be fetched later."""
    paths = *folder.glob("*"), *folder.glob("additional_chat_templates/*")
    return sorted(path for path in paths if path.suffix not in (".safetensors", ".gguf") and not os.path.isdir(path))


def _saved(backend: tokenizers.Tokenizer) -> str | None:
    """None for one that would not come back the same."""
    try:
        text = backend.to_str()
        again = tokenizers.Tokenizer.from_str(text)
    except Exception:  # The library raises a bare one for a part that is written in Python.
        return None
    return text if again.to_str() == text and again.encode_special_tokens == backend.encode_special_tokens else None
