import os
import stat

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
