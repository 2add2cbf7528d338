"""The cache's files and their folder, whatever they hold."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from forerun.checkpoints.cache import file, huge_pages
from forerun.checkpoints.cache.file import Entry, map_entry, write_entry
from forerun.checkpoints.cache.folder import CacheFolder
from forerun.errors import InputError

VERSION_2 = Path(__file__).with_name("v2.packed")
SMALL = Entry({"model": "é"}, [np.arange(size, dtype=np.uint8) for size in (100, 0, 64, 1)])


def entry(size=100_000, seed=0):
    return Entry(seed, [np.random.default_rng(seed).integers(0, 256, size, np.uint8)])


def plain(entry):
    return entry.notes, [array.tobytes() for array in entry.arrays]


def kept(cache):
    return sorted(path.name for path in cache.iterdir() if path.name != "lock")


def test_version_2_is_read_and_written_as_it_was(tmp_path):
    assert plain(map_entry(VERSION_2)) == plain(SMALL)
    write_entry(tmp_path / VERSION_2.name, SMALL)
    assert (tmp_path / VERSION_2.name).read_bytes() == VERSION_2.read_bytes()


def test_arrays_that_cross_huge_pages_come_back_aligned():
    many = Entry(None, [entry(size, size).arrays[0] for size in (3, 2 << 20, 70, (33 << 20) + 1, 5)])
    CacheFolder().keep("a", many, "it")
    found = CacheFolder().find("a", threads=2)
    assert plain(found) == plain(many)
    assert all(array.ctypes.data % 64 == 0 for array in found.arrays)
    assert (CacheFolder().path / "a.packed").stat().st_size == many.file_bytes


@pytest.mark.skipif(not huge_pages.system_has_huge_pages(), reason="a copy would have none either")
def test_file_that_cannot_have_huge_pages_is_copied(cache, monkeypatch):
    large = entry(35 << 20)
    CacheFolder().keep("a", large)
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NOHUGEPAGE)
    found = CacheFolder().find("a", threads=2)
    assert plain(found) == plain(large)
    assert str(cache) not in Path("/proc/self/maps").read_text()


def flipped(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place:][1:]


DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:50_000],
    "a page short": lambda data: data[:8192] + data[12288:],
    "longer": lambda data: data + b"\n",
    "zeros": lambda data: bytes(len(data)),
    "a lost page": lambda data: data[:8192] + bytes(4096) + data[12288:],
    "swapped pages": lambda data: data[:4096] + data[8192:12288] + data[4096:8192] + data[12288:],
    "swapped sectors": lambda data: data[:4096] + data[4608:5120] + data[4096:4608] + data[5120:],
    "swapped words": lambda data: data[:4096] + data[4104:4112] + data[4096:4104] + data[4112:],
    "only a checksum": lambda data: data[-16:],
    "version": flipped(8),
    "length of the notes": flipped(22),
    "notes": flipped(30),
    "one bit": flipped(54_321),
    "checksum": flipped(-1),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_file_is_named_and_replaced(cache, caplog, damage):
    folder, path = CacheFolder(), cache / "a.packed"
    folder.keep("a", entry(), "it")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert folder.find("a") is None
    assert f"{path} cannot be used" in caplog.text
    folder.keep("a", entry(), "it")
    assert plain(folder.find("a")) == plain(entry())


def test_sound_file_under_another_entrys_name_is_not_used(cache):
    folder = CacheFolder()
    folder.keep("a", entry())
    shutil.copy(cache / "a.packed", cache / "b.packed")
    assert folder.find("b") is None
    assert plain(folder.find("a")) == plain(entry())


def test_entries_used_longest_ago_make_way(cache, monkeypatch):
    monkeypatch.setenv("FORERUN_PACKED_GB", "0.00035")
    folder = CacheFolder()
    for age, key in enumerate("abc"):
        folder.keep(key, entry(), "it")
        os.utime(cache / f"{key}.packed", (age, age))
    (cache / "notes.txt").write_text("not ours")
    folder.find("a")
    folder.keep("d", entry(200_000), "it")
    assert kept(cache) == ["a.packed", "d.packed", "notes.txt"]


@pytest.mark.parametrize(("limit", "free", "cause"), [("0.00015", 10**9, "allows 0.00015"), ("1", 250_000, "half")])
def test_entry_that_cannot_fit_evicts_nothing(cache, monkeypatch, caplog, limit, free, cause):
    monkeypatch.setenv("FORERUN_PACKED_GB", limit)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert CacheFolder().keep("a", entry(), "it")
    assert not CacheFolder().keep("b", entry(200_000), "it")
    assert kept(cache) == ["a.packed"]
    assert cause in caplog.text


def test_limit_of_zero_neither_reads_nor_writes(cache, monkeypatch, caplog):
    CacheFolder().keep("a", entry(), "it")
    monkeypatch.setenv("FORERUN_PACKED_GB", "0")
    assert CacheFolder().find("a") is None
    assert not CacheFolder().keep("b", entry(), "it")
    assert kept(cache) == ["a.packed"]
    assert not caplog.records


def test_user_without_a_home_gets_no_folder_named_after_one(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", "~no-such-user/cache")
    monkeypatch.chdir(tmp_path)
    assert not CacheFolder().keep("a", entry())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("setting", ["-1", "20GB", "nan", "inf"])
def test_limit_that_is_no_size_is_refused(monkeypatch, setting):
    monkeypatch.setenv("FORERUN_PACKED_GB", setting)
    with pytest.raises(InputError, match=f"FORERUN_PACKED_GB is '{setting}'"):
        CacheFolder()


def test_disk_that_fills_up_leaves_no_file(cache, monkeypatch, caplog):
    def fail_after_a_page(path, arrays):
        yield bytes(4096)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file, "_with_checksum", fail_after_a_page)
    assert not CacheFolder().keep("a", entry(), "it")
    assert kept(cache) == []
    assert "No space left" in caplog.text


def test_writer_that_is_killed_leaves_no_entry_and_no_lock(cache):
    script = """
import os
from forerun.checkpoints.cache import file, folder
def die(path, arrays):
    yield bytes(100_000)
    os._exit(9)
file._with_checksum = die
folder.CacheFolder().keep("a", file.Entry(None, []), "it")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert kept(cache) == [".a.packed.forerun.partial"]
    assert CacheFolder().keep("b", entry(), "it")
    assert kept(cache) == ["b.packed"]


def test_writers_at_once_end_with_one_file(cache):
    def start(seed):
        CacheFolder().keep("a", entry(seed=seed), "it")
        return plain(CacheFolder().find("a"))

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(start, range(4))
    assert others == [first] * 3
    assert kept(cache) == ["a.packed"]
