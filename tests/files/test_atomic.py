import os
import stat

import pytest

from forerun.files.atomic import write_atomically


def test_a_pipe_and_a_link_are_written_through_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(pipe, b"new")
    assert (os.read(reader, 9), stat.S_ISFIFO(pipe.stat().st_mode)) == (b"new", True)
    os.close(reader)

    (link := tmp_path / "link").symlink_to(tmp_path / "file")
    write_atomically(link, b"new")
    assert (link.is_symlink(), (tmp_path / "file").read_bytes()) == (True, b"new")


def test_a_file_can_be_rewritten_from_itself_and_keeps_its_permissions(tmp_path):
    (path := tmp_path / "file").write_bytes(b"a\nb\n")
    path.chmod(0o600)
    with path.open("rb") as lines:
        write_atomically(path, (line.upper() for line in lines))
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"A\nB\n", 0o600)


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path):
    def pieces():
        yield b"new"
        raise KeyboardInterrupt

    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, pieces())
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


def test_a_users_own_partial_file_is_untouched(tmp_path):
    (own := tmp_path / "out.csv.partial").write_bytes(b"mine")
    write_atomically(tmp_path / "out.csv", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {own.name: b"mine", "out.csv": b"new"}
