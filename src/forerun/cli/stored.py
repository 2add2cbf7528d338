"""`forerun pull`, `list` and `rm`: the models that are on disk."""

import dataclasses
import os
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from forerun.cli.flags import settings_as_flags
from forerun.cli.terminal import notice, printable
from forerun.config import EngineConfig
from forerun.errors import InputError

if TYPE_CHECKING:
    from forerun.checkpoints.inventory import Inventory, PackedEntry, StoredModel

_CHOOSE_FILES = (
    *("model", "revision", "tokenizer", "tokenizer_revision", "hf_overrides", "hf_token", "download_dir"),
    *("speculative_model", "speculative_config", "dtype", "quantization"),  # on which the drafter depends
)

DownloadDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="Where hub models are kept; by default Hugging Face's cache.")
]


@settings_as_flags(without=[each.name for each in dataclasses.fields(EngineConfig) if each.name not in _CHOOSE_FILES])
def pull(config: EngineConfig) -> None:
    """Download a model and its drafter, so that it can start without the network."""
    from forerun.checkpoints.encoders import encoder_kind, fetch_encoder

    if encoder_kind(config):
        print(printable(f"{config.model} is on disk, with {fetch_encoder(config).parameters:,} parameters."))
        return
    from forerun.startup.fetching import fetch_models

    for checkpoint in fetch_models(config):
        size = sum(path.stat().st_size for path in checkpoint.weight_paths)
        print(printable(f"{checkpoint.name} is on disk, with {decimal(size)} of weights."))


def list_models(download_dir: DownloadDir = None) -> None:
    """Show the models on disk, with the sizes of their files, packed weights and heads."""
    from forerun.checkpoints.inventory import Inventory, folder_bytes

    def row(name: str, model: "StoredModel") -> list[str]:
        sizes = model.size, _size(model.packed), sum(map(folder_bytes, model.heads))
        return [printable(name), *(decimal(size) if size else "-" for size in sizes)]

    stored, rows = Inventory(download_dir), [["MODEL", "FILES", "PACKED", "HEAD"]]
    for name, model in sorted(stored.models.items()):
        rows.append(row(name, model))
        rows += [row(f"  :{file}", stored.gguf_model(model, file)) for file in stored.gguf_models(model)]
    width = max(len(name) for name, *_ in rows)
    for name, *sizes in rows:
        print(name.ljust(width), *(size.rjust(9) for size in sizes))
    if unused := _size(entry for entry in stored.packed if not entry.is_usable):
        notice(f"Nothing can use {decimal(unused)} of packed weights any more. `forerun rm --unused` frees them.")


def rm(
    names: Annotated[list[str] | None, typer.Argument(metavar="MODEL...", help="As `forerun list` names them.")] = None,
    unused: Annotated[
        bool, typer.Option("--unused", help="Delete the packed weights that nothing can use any more.")
    ] = False,
    head: Annotated[
        bool, typer.Option("--head", help="Delete the models' trained heads, and nothing else of theirs.")
    ] = False,
    download_dir: DownloadDir = None,
) -> None:
    """Delete models' downloads and packed weights. Your own files and trained heads stay."""
    if not names and (head or not unused):
        raise InputError("Name a model." if head else "Name a model, or give --unused.")
    from forerun.checkpoints.cache.folder import CacheFolder
    from forerun.checkpoints.inventory import Inventory

    stored = Inventory(download_dir)
    models = {model.name: model for model in map(stored.find, names or [])}.values()
    for model in models:  # before anything is deleted
        if head:
            _check_head(model)
        elif not (model.repo or model.packed):
            raise InputError(f"Only a trained head is stored for {model.name}. To delete that, add --head.")
    for model in models:
        if head:
            _delete_head(*model.heads)
        else:
            _delete_model(stored, model)
    if unused:
        freed = CacheFolder().delete(entry.path for entry in stored.packed if not entry.is_usable)
        print(f"Deleted {decimal(freed)} of unused packed weights." if freed else "No packed weights are unused.")


def _delete_model(stored: "Inventory", model: "StoredModel") -> None:
    from forerun.checkpoints.cache.folder import CacheFolder

    packed = CacheFolder().delete(entry.path for entry in model.packed)
    if model.repo:
        stored.delete_files(model)
        print(
            printable(f"Deleted {model.name}: {decimal(model.size)} of files and {decimal(packed)} of packed weights.")
        )
    else:
        print(printable(f"Deleted {decimal(packed)} of packed weights. The files of {model.name} are left alone."))
    for folder in model.heads:
        notice(f"Its trained head stays. `forerun rm --head {shlex.quote(str(folder))}` deletes that.")


def _check_head(model: "StoredModel") -> None:
    """A head cannot be downloaded again, so a name must leave no doubt which one is meant."""
    if not model.heads:
        raise InputError(f"{model.name} has no head.")
    if len(model.heads) > 1:
        raise InputError(f"{model.name} has several heads. Name one of them: {', '.join(map(str, model.heads))}.")
    [(folder, target)] = model.heads.items()
    if os.path.exists(target) and not os.path.isabs(target):
        raise InputError(
            f"The head was trained for {target}, a relative path that may have meant another model. "
            f"To delete it all the same, name its folder: {folder}."
        )


def _delete_head(folder: Path) -> None:
    from forerun.training.folders import claim, dataset_folder

    if folder.is_symlink():
        folder.unlink()
        print(printable(f"Deleted the link {folder}. The head that it led to is left alone."))
        return
    with claim(folder):  # which refuses one that is being trained
        if not (examples := dataset_folder(folder)).is_relative_to(folder):
            shutil.rmtree(examples)
        shutil.rmtree(folder)
    print(printable(f"Deleted the head in {folder}."))


def _size(entries: Iterable["PackedEntry"]) -> int:
    return sum(entry.size for entry in entries)
