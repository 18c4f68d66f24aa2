import os
import stat

import pytest

from tracegrad.files import replacing


def write(path, data=b"new", **options):
    with replacing(path, **options) as file:
        file.write(data)


def permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_old_file_stays_until_the_block_ends(tmp_path):
    path = tmp_path / ("é" * 120)
    path.write_bytes(b"old")
    with replacing(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
        assert file.name.endswith(".tmp")
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"new", [path.name])


def test_an_exception_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["file"])


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"new"


def test_permissions(tmp_path):
    before = os.umask(0o027)
    try:
        write(tmp_path / "plain")
        write(tmp_path / "private", mode=0o600)
        assert (permissions(tmp_path / "plain"), permissions(tmp_path / "private")) == (0o640, 0o600)
        (tmp_path / "plain").chmod(0o664)
        write(tmp_path / "plain", mode=0o600)
        assert permissions(tmp_path / "plain") == 0o664
    finally:
        os.umask(before)


@pytest.mark.parametrize(("durable", "expected"), [(True, [(False, False), (True, True)]), (False, [])])
def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch, durable, expected):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists())))
    write(path, durable=durable)
    assert synced == expected


def test_errors_name_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/file'$"):
        write(tmp_path / "missing" / "file")
    with pytest.raises(IsADirectoryError):
        write(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe' is not a regular file"):
        write(tmp_path / "pipe")
