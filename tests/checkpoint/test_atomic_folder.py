"""Whenever a writer stops, a reader finds all of the old files or all of the new."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from learnkit.checkpoint.atomic_folder import atomic_files

OLD = {"both": "old", "gone": "old", "part/gone": "old", "shared/both": "old", "linked": "blob"}
NEW = {"both": "new", "added": "new", "other/added": "new", "shared/both": "new", "linked": "new"}
USERS = {"notes": "mine", "shared/notes": "mine"}
CHANGES = ("replace", "link", "symlink", "unlink", "mkdir", "rmdir", "fsync")


@pytest.fixture(autouse=True)
def no_wait_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def used_folder(name):
    fill(folder := Path(name), OLD | USERS)
    Path("blob").write_text("blob")
    (folder / "linked").unlink()
    (folder / "linked").symlink_to("../blob")
    return folder


def save(folder):
    with atomic_files(folder, lambda folder, new: {Path(name) for name in OLD if (folder / name).exists()}) as new:
        fill(new, NEW)


def read(folder):
    return {name: (folder / name).read_text() for name in OLD | NEW | USERS if (folder / name).exists()}


def listing(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*"))


def before_each_change(patch, act):
    def wrapped(call):
        def change(*args, **kwargs):
            act()
            return call(*args, **kwargs)

        return change

    for name in CHANGES:
        patch.setattr(os, name, wrapped(getattr(os, name)))


def test_a_kill_at_any_point_leaves_one_whole_set_and_the_next_save_tidies_up():
    folder, killed, is_copying = used_folder("model"), [], []

    def copy_as_it_is():
        if not is_copying:
            is_copying.append(True)
            killed.append(Path(shutil.copytree(folder, f"killed{len(killed)}", symlinks=True)))
            is_copying.clear()

    with pytest.MonkeyPatch.context() as patch:
        before_each_change(patch, copy_as_it_is)
        save(folder)
    found = [read(copy) for copy in killed]
    n_old = found.count(OLD | USERS)
    assert found == [OLD | USERS] * n_old + [NEW | USERS] * (len(found) - n_old) and 0 < n_old < len(found)
    assert listing(folder) == sorted([*NEW, *USERS, "other", "shared"])
    for copy in killed:
        save(copy)
        assert read(copy) == NEW | USERS and not any(file.is_symlink() for file in copy.rglob("*"))
    assert Path("blob").read_text() == "blob"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_error_at_any_point_leaves_one_whole_set(error):
    for point in count():
        folder, changes = used_folder(f"model{point}"), count()

        def fail(changes=changes, point=point):
            if next(changes) == point:
                raise error

        with pytest.MonkeyPatch.context() as patch:
            before_each_change(patch, fail)
            try:
                save(folder)
            except type(error):
                assert read(folder) in (OLD | USERS, NEW | USERS)
            else:
                assert read(folder) == NEW | USERS
        if next(changes) <= point:
            break
    assert point > 20


def test_a_drive_without_links_gets_the_new_files_too(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    folder = used_folder("model")
    monkeypatch.setattr(os, "symlink", refuse)
    save(folder)
    assert read(folder) == NEW | USERS and not list(folder.glob(".*"))


def test_a_linked_subfolder_and_a_second_writer_are_refused():
    folder = used_folder("model")
    with atomic_files(folder, lambda folder, new: set()) as new:
        fill(new, {"both": "old"})
        with pytest.raises(BlockingIOError, match="Another process"):
            save(folder)
    (folder / "part").rename("elsewhere")
    (folder / "part").symlink_to("../elsewhere")
    with pytest.raises(OSError, match="part is a link"):
        save(folder)
    assert read(folder) == OLD | USERS
