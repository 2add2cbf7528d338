"""All that is stored for each model: its files in the hub's cache, its packed weights and its heads."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CachedFileInfo, CachedRepoInfo, CacheNotFound, constants, scan_cache_dir

from forerun.checkpoints.cache.file import Damaged, read_notes
from forerun.checkpoints.cache.folder import CacheFolder, heads_folder
from forerun.checkpoints.cache.origin import Origin, place_of
from forerun.checkpoints.gguf import ollama
from forerun.checkpoints.gguf.files import choose, models_in, with_label, with_missing_parts
from forerun.checkpoints.source import CONFIG, SMALL_FILES, Source, hub_id
from forerun.config.model_fields import Fields, read_json
from forerun.errors import InputError, ModelError

logger = logging.getLogger(__name__)


class PackedEntry(NamedTuple):
    path: Path
    size: int
    origin: Origin | None
    """Unknown if it is damaged, or of another release."""

    @property
    def is_usable(self) -> bool:
        return self.origin is not None and self.origin.is_usable


@dataclass
class StoredModel:
    name: str
    """Its hub id, or the path of a model of the user's own."""
    repo: CachedRepoInfo | None = None
    size: int = 0
    """Of its files."""
    only_files: list[CachedFileInfo] | None = None
    """If it is one of the repository's GGUF models."""
    packed: list[PackedEntry] = field(default_factory=list)
    heads: dict[Path, str] = field(default_factory=dict)
    """Each one's folder, and the name of its target as that was typed."""


class Inventory:
    """It reads no weights and asks no hub."""

    def __init__(self, download_dir: str | None = None) -> None:
        self.models: dict[str, StoredModel] = {}
        self.packed = [_packed_entry(path, size) for path, size in CacheFolder().sizes().items()]
        with suppress(CacheNotFound):
            self._add_repos(download_dir)
        self._add_packed()
        for head in sorted(heads_folder().glob("*/")):
            name = _target_of(head)
            base = self._named(name.rpartition(":")[0])
            known = self._named(name) or (base if base and base.repo else None)
            (known or self.models.setdefault(name, StoredModel(name))).heads[head] = name

    def find(self, name: str) -> StoredModel:
        """By any name that would load it. The folder of a head names that head alone."""
        for each in self.models.values():
            if heads := {head: str(head) for head in each.heads if place_of(head) == place_of(Path(name))}:
                return StoredModel(name, heads=heads)
        if model := self._named(name):
            return model
        place, _, label = name.rpartition(":")
        if (model := self._named(place)) and model.repo:
            return self.gguf_model(model, self._gguf_named(model, label))
        raise InputError(f"Nothing is stored for {name}. `forerun list` has the names of what is.")

    def gguf_models(self, model: StoredModel) -> list[str]:
        """The first file of each."""
        return models_in({name for name, _ in _files_of(model)})

    def gguf_model(self, model: StoredModel, first: str) -> StoredModel:
        """The part of a hub model that is one of its `gguf_models`, in all its revisions."""
        own = [file for name, file in _files_of(model) if name in with_missing_parts([first])]
        places = {place_of(file.file_path) for file in own}
        packed = [entry for entry in model.packed if entry.origin and entry.origin.model in places]
        size = sum({file.blob_path: file.size_on_disk for file in own}.values())
        heads = {
            head: target
            for head, target in model.heads.items()
            if ":" in target and with_label(self.gguf_models(model), target.rpartition(":")[2])[:1] == [first]
        }
        return StoredModel(f"{model.name}:{first}", model.repo, size, own, packed, heads)

    def delete_files(self, model: StoredModel) -> None:
        """Those of a hub model. With one GGUF model, the repository goes too if nothing else in it is of value."""
        assert model.repo
        valued = [file for name, file in _files_of(model) if name not in (*SMALL_FILES, ".gitattributes")]
        if model.only_files and any(file not in model.only_files and file.file_path.exists() for file in valued):
            plan = self._hub.delete_files(*model.only_files)
            # The client would also delete what a link leads to outside the cache, which is the user's own file.
            blobs = frozenset(blob for blob in plan.blobs if blob.is_relative_to(model.repo.repo_path))
            replace(plan, blobs=blobs).execute()
            left = [file.file_path for file in model.only_files]
        else:  # by its folder, since two repositories may hold one commit
            replace(self._hub.delete_revisions(), repos=frozenset([model.repo.repo_path])).execute()
            left = [model.repo.repo_path]
        for path in filter(os.path.lexists, left):  # The hub's client only logs that.
            raise ModelError(f"{path} could not be deleted. Check its permissions.")

    def _gguf_named(self, model: StoredModel, label: str) -> str:
        """Where loading would take the first of several that fit the label, this refuses."""
        models = self.gguf_models(model)
        if label in models:
            return label
        if (fitting := with_label(models, label))[1:]:
            raise InputError(
                f"{model.name}:{label} fits several files. Name one after the colon: {', '.join(fitting)}."
            )
        return choose(Source(model.name, Path(), with_missing_parts(models)), None if label == "latest" else label)[0]

    def _add_repos(self, download_dir: str | None) -> None:
        try:
            self._hub = scan_cache_dir(download_dir or constants.HF_HUB_CACHE)
        except ValueError:
            raise InputError(f"{download_dir or constants.HF_HUB_CACHE} is a file, and not a folder.") from None
        for damage in self._hub.warnings:
            logger.warning("A part of the hub's cache is left out. %s", damage)
        for repo in self._hub.repos:
            if repo.repo_type == "model":
                begun = [each for each in self._hub.incomplete_files if each.file_path.is_relative_to(repo.repo_path)]
                size = repo.size_on_disk + sum(each.size_on_disk for each in begun)
                self.models[repo.repo_id] = StoredModel(repo.repo_id, repo, size)

    def _add_packed(self) -> None:
        repos = {model.repo.repo_path.resolve(): model for model in self.models.values() if model.repo}
        for entry in self.packed:
            if entry.origin:
                place = Path(entry.origin.model)
                model = next(filter(None, map(repos.get, place.parents)), None)
                model = model or self.models.setdefault(str(place), StoredModel(str(place), size=_size_of_own(place)))
                model.packed.append(entry)

    def _named(self, name: str) -> StoredModel | None:
        """As in loading, a path that exists comes before a hub id."""
        if not name:
            return None
        path = Path(os.path.expanduser(name))
        if name.startswith(ollama.PREFIX):
            with suppress(ModelError):  # A head may outlast its model.
                path = ollama.find_weights(name)
        own, other = self.models.get(place_of(path)), self.models.get(hub_id(name))
        return own or (None if other and other.repo and path.exists() else other)


def folder_bytes(folder: Path, pattern: str = "**/*") -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def _size_of_own(place: Path) -> int:
    return place.stat().st_size if place.is_file() else folder_bytes(place, "*")


def _files_of(model: StoredModel) -> list[tuple[str, CachedFileInfo]]:
    """Each with its name in the repository."""
    revisions = model.repo.revisions if model.repo else ()
    return [
        (file.file_path.relative_to(each.snapshot_path).as_posix(), file) for each in revisions for file in each.files
    ]


def _packed_entry(path: Path, size: int) -> PackedEntry:
    try:
        return PackedEntry(path, size, Origin(*read_notes(path)["origin"]))
    except (Damaged, OSError, KeyError, TypeError):
        return PackedEntry(path, size, None)


def _target_of(head: Path) -> str:
    """A head whose training has yet to save anything goes by its folder."""
    with suppress(ModelError):
        name = Fields(read_json(head / CONFIG), str(head)).section("target").get("name")
        if isinstance(name, str):
            return name
    return str(head)
