"""Which models `forerun serve` lists, from its arguments, its config file and `--lora-modules`."""

import json
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple
from urllib.parse import quote

from typer.core import TyperCommand

from forerun.cli.serve_config import ConfigFile, Section, Setting, at, place_of_fault, typed_settings
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.server.settings import ModelConfig, ServerConfig

_MODEL_KEYS = (
    *(field.name for field in fields(EngineConfig)),
    "served_model_name",
    "lora_modules",
    "idle_timeout",
    "max_n",
    "one_user_per_key",
    "tool_call_parser",
    "reasoning_parser",
    "generation_config",
    "override_generation_config",
    "default_chat_template_kwargs",
)
"""The parameters that an entry of `models` may have."""


class Service(NamedTuple):
    """What one command line asks for."""

    host: str
    port: int
    server: ServerConfig
    models: list[ModelConfig]


def plan_service(command: TyperCommand, context: Any, for_one_model: Callable[..., Service]) -> Service:
    """A model's own settings come first, then the typed flags, then the rest of the file."""

    def check(section: Section) -> Service:
        return for_one_model(
            **context.params | {"served_model_name": None} | {name: setting.value for name, setting in section.items()}
        )

    def checked(section: Section) -> Service:
        try:
            return check(section)
        except InputError as fault:
            with at(place_of_fault(section, check, fault)):
                raise

    path = context.params["config_file"]
    file = None if path is None else ConfigFile(path, command, _MODEL_KEYS)
    shared = (file.shared if file else {}) | typed_settings(context)
    adapters = shared.pop("lora_modules", None)
    entries = [*_named_outside_the_list(shared), *(file.models if file else ())]
    if not entries:
        raise InputError("Name a model, as in `forerun serve HuggingFaceTB/SmolLM2-1.7B-Instruct`, or list some.")
    is_shared = len(entries) > 1 or adapters or any("lora_modules" in entry for entry in entries)
    share = shared.get("gpu_memory_utilization") if is_shared else None
    service = checked(shared | entries[0] | ({"gpu_memory_utilization": share} if share else {}))
    if share:  # It is the share of all models together.
        shared["gpu_memory_utilization"] = Setting(None)
        service = service._replace(server=replace(service.server, memory_share=share.value))

    bases = [checked(shared | entry).models[0] for entry in entries]
    listed = [
        (base, entry.get("served_model_name", entry["model"])) for base, entry in zip(bases, entries, strict=True)
    ]
    listed += _adapters(adapters, bases)
    for base, entry in zip(bases, entries, strict=True):
        listed += _adapters(entry.get("lora_modules"), [base])
    _refuse_equal_names(listed)
    return service._replace(models=_with_own_learn_dirs([model for model, _ in listed]))


def _named_outside_the_list(shared: Section) -> list[Section]:
    """Takes them out of `shared`, with their names."""
    first, more, names = (shared.pop(key, None) for key in ("model", "more_models", "served_model_name"))
    models = [first, *map(Setting, more.value if more else ())] if first else []
    if names is None:
        return [{"model": model} for model in models]
    if len(models) == 1:
        return [{"model": models[0], "served_model_name": names}]
    with at(names.place):
        if len(names.value) != len(models):
            raise InputError(
                f"--served-model-name has {len(names.value)} names for {len(models)} models outside the list `models`. "
                "Give one name for each, in order. In that list, each entry has its own."
            )
    return [
        {"model": model, "served_model_name": names._replace(value=[name])}
        for model, name in zip(models, names.value, strict=True)
    ]


def _adapters(given: Setting | None, bases: list[ModelConfig]) -> list[tuple[ModelConfig, Setting]]:
    if given is None:
        return []
    with at(given.place):
        return [(_adapter(text, bases), given) for text in given.value]


def _adapter(text: str, bases: list[ModelConfig]) -> ModelConfig:
    """As in vLLM, it goes onto a served model, whatever base its own config names."""
    name, _, path = text.partition("=")
    try:
        module = json.loads(text) if text.lstrip().startswith("{") else {"name": name, "path": path}
    except (ValueError, RecursionError):
        module = {}
    name, path, base_name = (module.pop(key, None) for key in ("name", "path", "base_model_name"))
    if module or not all(isinstance(each, str) and each for each in (name, path)):
        raise InputError(
            f'--lora-modules takes NAME=PATH, or JSON with "name", "path" and perhaps "base_model_name", not {text}.'
        )
    named = [base for base in bases if base_name in base.names]
    named = named or [base for base in bases if len(bases) == 1 or base_name == base.engine.model]
    if len(named) != 1:
        example = json.dumps({"name": name, "path": path, "base_model_name": bases[0].names[0]})
        raise InputError(f"Say which of the served models the adapter {name} is for: --lora-modules '{example}'")
    (base,) = named
    return replace(base, names=(name,), parent=base.names[0], engine=replace(base.engine, lora_path=path))


def _with_own_learn_dirs(models: list[ModelConfig]) -> list[ModelConfig]:
    """A folder holds one model's head, so models that were given the same one each get a folder inside it."""
    users = Counter(model.engine.learn_dir for model in models)

    def with_own(model: ModelConfig) -> ModelConfig:
        if (folder := model.engine.learn_dir) is None or users[folder] == 1:
            return model
        own = os.path.join(folder, f"model-{quote(model.names[0], safe='')}")
        return replace(model, engine=replace(model.engine, learn_dir=own))

    return list(map(with_own, models))


def _refuse_equal_names(listed: list[tuple[ModelConfig, Setting]]) -> None:
    taken: set[str] = set()
    for model, origin in listed:
        if twice := taken.intersection(model.names):
            with at(origin.place):
                raise InputError(f"Two models are called {min(twice)!r}. Give each a served-model-name of its own.")
        taken.update(model.names)
