"""Where a model's files come from: a folder, or the Hugging Face hub by way of its cache."""

import errno
import logging
import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_session,
    hf_hub_url,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers

from forerun.config import EngineConfig
from forerun.errors import ModelError
from forerun.text.tokenizer import VOCABULARIES

logger = logging.getLogger(__name__)

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS, INDEX, ADAPTER_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"

SMALL_FILES = [
    CONFIG,
    ADAPTER_CONFIG,
    MODELOPT_CONFIG,
    INDEX,
    *VOCABULARIES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
_HUB_ADDRESS = re.compile(r"^(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_DEFAULT_PATIENCE = 30.0
_PEEKED_BYTES = 4 << 20


@dataclass(frozen=True)
class Hub:
    """With which token the hub is asked, and where its files are kept. None is the client's own default."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None

    @classmethod
    def of(cls, config: EngineConfig) -> "Hub":
        # True would only add the client's refusal to go on without a login.
        token = None if config.hf_token is True else config.hf_token
        return cls(token, os.path.abspath(os.path.expanduser(config.download_dir)) if config.download_dir else None)

    def snapshot(self, name: str, revision: str | None, patterns: Sequence[str], cached_only: bool = False) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(patterns),
                local_files_only=cached_only,
                token=self.token,
                cache_dir=self.cache_dir,
            )
        )

    def has_small_files(self, name: str, revision: str | None) -> bool:
        """Whether a model in Hugging Face's layout can be opened from the cache, with no request."""
        with _explained(name, revision, self):
            folder = _cached_folder(name, revision, self)
            return folder is not None and _has_small_files(name, revision, folder, self)


USUAL_HUB = Hub()


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    files: frozenset[str]
    """What the model consists of, downloaded yet or not."""
    on_hub: bool = False
    patience: float = _DEFAULT_PATIENCE
    hub: Hub = USUAL_HUB

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        patience: float | None = None,
        suffice: Callable[[frozenset[str]], bool] | None = None,
        hub: Hub = USUAL_HUB,
    ) -> "Source":
        """Find a model and fetch its small files. One that is whole in the cache is used without asking the hub.

        `suffice` says whether the cached files do, for a model that is not in Hugging Face's layout.
        """
        path = Path(os.path.expanduser(name))  # unlike Path's, it leaves an unknown ~user as it is
        if not name.strip():
            raise ModelError("The model's name is empty. Give a folder, or a hub id such as 'owner/name'.")
        if path.is_dir():
            if revision is not None:
                raise ModelError(f"{name} is a folder, which has no revisions. Leave out revision={revision!r}.")
            return cls(name, path.resolve(), _files_in(path), hub=hub)
        if path.exists():
            raise ModelError(
                f"{name} is a file, and not GGUF. Give the folder that holds {CONFIG} and the safetensors weights, "
                "or unpack the file if it is an archive."
            )

        name = hub_id(name)
        patience = _DEFAULT_PATIENCE if patience is None else patience
        with _explained(name, revision, hub):
            cached = _cached_folder(name, revision, hub)
            if cached and (suffice(_files_in(cached)) if suffice else _has_small_files(name, revision, cached, hub)):
                return cls(name, cached, _files_in(cached), True, patience, hub)
            try:
                files = _list_hub_files(name, revision, patience, hub)
            except Exception:
                if cached is None:
                    raise
                logger.warning("The hub did not answer for %s; using the files that are in the cache.", name)
                return cls(name, cached, _files_in(cached), True, patience, hub)
            # The client complains if it is to fetch nothing, so a repository of GGUF files gives up one that all have.
            small = SMALL_FILES if files.intersection(SMALL_FILES) else [".gitattributes"]
            return cls(name, hub.snapshot(name, revision, small), files, True, patience, hub)

    def fetch(self, files: Sequence[str]) -> None:
        """See that these files are in the folder, downloading with progress those that are not."""
        missing = [file for file in files if not (self.folder / file).is_file()]
        if missing and self.on_hub:
            commit = self.folder.name
            with _explained(self.name, commit, self.hub):
                if set(missing) <= _list_hub_files(self.name, commit, self.patience, self.hub):
                    self.hub.snapshot(self.name, commit, missing)
        for file in missing:
            if not (self.folder / file).is_file():
                raise ModelError(f"{self.name} is incomplete: {file} is missing. Download or copy the model again.")

    def fetch_matching(self, patterns: Sequence[str]) -> None:
        """Download the files that match. The hub is asked only if its listing in the cache shows some missing."""
        if self.on_hub:
            with _explained(self.name, self.folder.name, self.hub):
                try:
                    self.hub.snapshot(self.name, self.folder.name, patterns, cached_only=True)
                except errors.LocalEntryNotFoundError:
                    self.hub.snapshot(self.name, self.folder.name, patterns)

    def peek(self, file: str, most: int) -> Generator[bytes, None, None]:
        """The first bytes of a file on the hub, in pieces. They end at a failure, which the download will explain."""
        url = hf_hub_url(self.name, file, revision=self.folder.name)
        headers = build_hf_headers(token=self.hub.token) | {"Range": f"bytes=0-{most - 1}"}
        with suppress(Exception), get_session().stream("GET", url, headers=headers, timeout=self.patience) as response:
            yield from response.raise_for_status().iter_bytes(_PEEKED_BYTES)


def hub_id(name: str) -> str:
    """Without the address by which Ollama and a browser name a repository."""
    return _HUB_ADDRESS.sub("", name).removesuffix("/")


def _files_in(folder: Path) -> frozenset[str]:
    try:
        paths = *folder.iterdir(), *folder.glob("*/*.gguf")  # the parts of a split file often have a folder
        return frozenset(path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path))
    except OSError as error:
        raise ModelError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _cached_folder(name: str, revision: str | None, hub: Hub) -> Path | None:
    for config in (CONFIG, ADAPTER_CONFIG):
        if isinstance(path := try_to_load_from_cache(name, config, hub.cache_dir, revision=revision), str):
            return Path(path).parent
    try:
        folder = hub.snapshot(name, revision, [], cached_only=True)
    except errors.LocalEntryNotFoundError:
        return None
    return folder if any(file.endswith(".gguf") or file in VOCABULARIES for file in _files_in(folder)) else None


def _has_small_files(name: str, revision: str | None, folder: Path, hub: Hub) -> bool:
    """Other programs fill the cache too, and may have taken only a config."""
    try:
        hub.snapshot(name, revision, SMALL_FILES, cached_only=True)
    except errors.LocalEntryNotFoundError:
        return False
    files = _files_in(folder)
    return ADAPTER_WEIGHTS in files or bool(files & {WEIGHTS, INDEX} and files.intersection(VOCABULARIES))


def _list_hub_files(name: str, revision: str | None, patience: float, hub: Hub) -> frozenset[str]:
    """Asks on a thread of its own, because the client's timeout covers neither name lookup nor its retries."""
    answer: Future[frozenset[str]] = Future()

    def ask() -> None:
        try:
            siblings = model_info(name, revision=revision, timeout=patience, token=hub.token).siblings or []
            answer.set_result(frozenset(sibling.rfilename for sibling in siblings))
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=ask, name="forerun-hub", daemon=True)
    thread.start()
    thread.join(patience)
    if not answer.done():
        raise TimeoutError(f"no answer in {patience:g} seconds")
    return answer.result()


@contextmanager
def _explained(name: str, revision: str | None, hub: Hub) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub's client lets through the errors of two HTTP stacks and of the file system
        raise ModelError(_explain(error, name, revision, hub)) from error


def _explain(error: Exception, name: str, revision: str | None, hub: Hub) -> str:
    match error:
        case errors.HFValidationError():
            return f"There is no folder {name}, and that is not a hub id such as 'owner/name'. Check the path."
        case errors.GatedRepoError() if hub.token is False:
            return f"{name} is gated, and no token was sent for it. To use it, accept its terms and `hf download` it."
        case errors.GatedRepoError():
            return (
                f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}. Name one of its branches, tags or commits, or leave it out."
        case errors.RepositoryNotFoundError():
            return (
                f"There is no folder or hub model named {name}. Check the spelling; "
                "if the model is private, run `hf auth login` or set HF_TOKEN."
            )
        case errors.HfHubHTTPError() if error.response.status_code < 500 and error.response.status_code != 429:
            return (
                f"The hub refused to serve {name} (HTTP {error.response.status_code}). "
                "Check the name, and that your token (HF_TOKEN) may read it."
            )
        case errors.HfHubHTTPError():
            return f"The hub could not serve {name} (HTTP {error.response.status_code}). Try again later."
        case errors.OfflineModeIsEnabled():
            return f"{name} is not a folder or whole in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EROFS | errno.EACCES):
            return (
                f"Cannot store {name} in {hub.cache_dir or constants.HF_HUB_CACHE}: {error.strerror}. "
                f"Set {'download_dir' if hub.cache_dir else 'HF_HOME'} to a folder that is writable and has room."
            )
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{name} is not a folder or whole in the cache, and the hub could not be reached ({cause}). "
        "Check the network and try again, or give a folder that holds the model."
    )
