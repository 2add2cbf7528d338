"""New processes, so that nothing which one measurement loaded or learnt reaches the next."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from unittest import mock

_T = TypeVar("_T")


def in_new_process(function: Callable[..., _T], *arguments: Any) -> _T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=parent) as name:
        yield Path(name)


@contextmanager
def empty_cache(parent: Path) -> Iterator[Path]:
    """Forerun's cache for the block, and for the processes that start in it."""
    with temporary_folder(parent) as folder, mock.patch.dict(os.environ, FORERUN_CACHE=str(folder)):
        yield folder
