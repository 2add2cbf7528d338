"""What an entry of the cache was made from. Its key cannot say, so its notes do, for `forerun list` and `rm`."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Self

from forerun.checkpoints.cache.keys import PACKAGE, SHAPING_CODE, code_digest, file_identity


class Origin(NamedTuple):
    """Plain JSON."""

    model: str
    """The `place_of` its folder or its GGUF file."""
    files: dict[str, str]
    """The identity of each, by its real path."""
    configs: dict[str, str]
    """The hash of each, since saving one again as it was changes no key."""
    package: str
    """Where the Forerun that wrote it is installed."""
    code: str
    libraries: dict[str, str]

    @classmethod
    def of(cls, model: Path, files: Iterable[Path], configs: Iterable[Path], *libraries: str) -> Self:
        return cls(
            place_of(model),
            {str(path): repr(file_identity(path)) for path in map(Path.resolve, files)},
            {str(path): _hash(path) for path in map(Path.resolve, configs)},
            str(PACKAGE),
            _installed(PACKAGE),
            {name: version(name) for name in libraries},
        )

    @property
    def is_usable(self) -> bool:
        """Whether this Forerun, or the one that wrote it, could still ask for the entry."""
        now = self.of(Path(self.model), map(Path, self.files), map(Path, self.configs), *self.libraries)
        if (now.files, now.configs) != (self.files, self.configs):
            return False
        if (now.code, now.libraries) == (self.code, self.libraries):
            return True
        return self.package != now.package and _installed(Path(self.package)) == self.code


def place_of(model: Path) -> str:
    """A file of a hub model keeps its own name, and not that of the blob that it links to."""
    return str(model.parent.resolve() / model.name if model.is_file() else model.resolve())


def _hash(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


@cache
def _installed(package: Path) -> str:
    return code_digest(*SHAPING_CODE, "ops/cpu/_core*.so", package=package)
