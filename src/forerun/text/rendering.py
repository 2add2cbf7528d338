"""transformers' own rendering of chat templates, without the second that `import transformers` takes.

That second goes to reading the source of every model, in the package's `__init__`. The modules that render need none of
it, so they are imported from the same folder as those of an empty package with another name.
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module, metadata, util
from types import ModuleType
from typing import Any

_ALIAS = "_transformers_for_templates"


def create_renderer(chat_template: str | dict[str, str] | None, spellings: dict[str, str]) -> Callable[..., Any]:
    """`apply_chat_template`, which every tokenizer inherits unchanged. Without a vocabulary, it can give only text."""
    sys.modules.setdefault(_ALIAS, _empty_package())
    base = import_module(f"{_ALIAS}.tokenization_utils_base").PreTrainedTokenizerBase
    return base(chat_template=chat_template, model_specific_special_tokens=spellings).apply_chat_template


def _empty_package() -> ModuleType:
    spec = util.find_spec("transformers")
    assert spec and spec.origin
    # Not the spec's own list of folders: some modules of transformers put a `Path` there, which imports pass over.
    folders = [os.path.dirname(spec.origin)]
    package = ModuleType(_ALIAS)
    vars(package).update(__path__=folders, __version__=metadata.version("transformers"), __getattr__=_from_whole)
    return package


def _from_whole(name: str) -> Any:
    """A release whose modules need more of their package is then slower to start, and no worse."""
    if name.startswith("__"):  # as `inspect` asks of every module
        raise AttributeError(name)
    return getattr(import_module("transformers"), name)
