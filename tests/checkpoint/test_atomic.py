import os
import stat
import sys
from pathlib import Path

import pytest

from learnkit.checkpoint.atomic import atomic_write

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def write(path, text):
    with atomic_write(path) as temporary:
        temporary.write_text(text)


def test_the_file_changes_only_once_the_new_one_is_whole():
    path = Path("new/folder/a [1].txt")
    write(path, "old")
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert (path.read_text(), temporary.name) == ("old", path.name)
    assert (path.read_text(), os.listdir(path.parent)) == ("new", [path.name])


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError(), FileNotFoundError(2, "No such file", "b.txt")])
def test_an_error_passes_through_and_leaves_the_old_file_alone(error):
    write("a.txt", "old")
    with pytest.raises(type(error)) as caught, atomic_write("a.txt") as temporary:
        temporary.write_text("ne")
        raise error
    assert (caught.value, Path("a.txt").read_text(), os.listdir()) == (error, "old", ["a.txt"])


def test_the_data_is_on_the_disk_before_the_name_changes(monkeypatch):
    write("a.txt", "old")
    seen = []
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append((os.fstat(fd).st_size, Path("a.txt").read_text())))
    write("a.txt", "longer")
    assert seen[0] == (6, "old")


@posix
def test_links_and_permissions_stay():
    write("a.txt", "old")
    Path("plain.txt").touch()
    assert os.stat("a.txt").st_mode == os.stat("plain.txt").st_mode
    os.chmod("a.txt", 0o640)
    os.symlink("a.txt", "link.txt")
    write("link.txt", "new")
    assert Path("link.txt").is_symlink() and Path("a.txt").read_text() == "new"
    assert stat.S_IMODE(os.stat("a.txt").st_mode) == 0o640


@posix
def test_what_a_dead_writer_left_is_removed_but_not_a_live_ones():
    Path(".a.txt.partial-dead").mkdir()
    Path(".a.txt.partial-dead/a.txt").write_text("ha")
    with atomic_write("a.txt") as temporary:
        temporary.write_text("slow")
        write("a.txt", "quick")
    assert (Path("a.txt").read_text(), os.listdir()) == ("slow", ["a.txt"])


def test_a_path_that_cannot_be_a_file_is_named():
    Path("folder").mkdir()
    Path("file").touch()
    with pytest.raises(IsADirectoryError, match="folder"):
        write("folder", "")
    with pytest.raises(OSError, match=r"Could not write file.a\.txt"):
        write("file/a.txt", "")
