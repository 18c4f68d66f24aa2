"""Entries on disk: whole or absent, private, and bounded."""

import errno
import os
import stat
from pathlib import Path

import pytest

import tracegrad as tg
from tracegrad import configuration, disk
from tracegrad.disk import keys, store

ENTRY = disk.Entry("a title", [b"code\n", b"", b"\0data"], {"imports": ["x"]})


def kept(name="one", entry=ENTRY):
    key = disk.key_for(name)
    disk.keep(key, entry)
    return key, Path(tg.config.cache, f"user-{os.geteuid()}", key)


def test_an_entry_comes_back_and_only_its_user_can_read_it(cache):
    key, path = kept()
    assert disk.fetch(key) == ENTRY
    assert disk.fetch(disk.key_for("other")) is None
    assert [stat.S_IMODE(x.stat().st_mode) for x in (cache, path.parent, path)] == [0o700, 0o700, 0o600]


def test_every_cut_and_every_changed_byte_is_a_miss(cache):
    key, path = kept()
    data = path.read_bytes()
    for position in range(len(data)):
        for damaged in (data[:position], data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]):
            path.write_bytes(damaged)
            assert disk.fetch(key) is None
    disk.keep(key, ENTRY)
    assert disk.fetch(key) == ENTRY


def test_an_entry_under_another_name_is_a_miss(cache):
    (_, path), (key, other) = kept(), kept("two")
    path.replace(other)
    assert disk.fetch(key) is None


@pytest.mark.parametrize("part", ["file", "folder"])
def test_what_others_can_write_is_not_read(cache, part):
    key, path = kept()
    (path if part == "file" else path.parent).chmod(0o777)
    assert disk.fetch(key) is None
    disk.keep(key, ENTRY)
    assert disk.fetch(key) == (ENTRY if part == "file" else None)


def test_what_another_user_owns_is_not_read(cache, monkeypatch):
    key, path = kept()
    someone = os.geteuid() + 1
    path.parent.rename(cache / f"user-{someone}")
    monkeypatch.setattr(os, "geteuid", lambda: someone)
    assert disk.fetch(key) is None


@pytest.mark.parametrize("put", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path.parent / "precious")])
def test_something_else_in_an_entrys_place_does_no_harm(cache, put):
    key, path = kept()
    (path.parent / "precious").write_text("mine")
    path.unlink()
    put(path)
    assert disk.remembered(key, lambda: ENTRY) == (ENTRY, False)
    assert (path.parent / "precious").read_text() == "mine"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_only_the_entry(cache, monkeypatch, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    old, path = kept()
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    new, _ = kept("two")
    assert (disk.fetch(old), disk.fetch(new)) == (ENTRY, None)
    assert list(path.parent.iterdir()) == [path]


def test_the_least_recently_used_make_room(cache):
    with tg.config(cache_size=20_000):
        favourite, path = kept("favourite")
        (path.parent / "notes.txt").write_text("not ours" * 5000)
        for number in range(60):
            _, latest = kept(number, disk.Entry("", [bytes(900)]))
            os.utime(latest, (number, number))
            assert sum(file.size for file in store.files()) <= 20_000
        huge, _ = kept("huge", disk.Entry("", [bytes(15_000)]))
        assert (disk.fetch(favourite), disk.fetch(huge), disk.fetch(disk.key_for(0))) == (ENTRY, None, None)
        assert latest.exists() and (path.parent / "notes.txt").exists() and len(store.files()) > 15


def test_their_number_is_bounded_too(cache, monkeypatch):
    monkeypatch.setattr(store, "MOST_ENTRIES", 32)
    for number in range(80):
        kept(number)
    assert 28 <= len(store.files()) <= 32


def test_abandoned_files_go_and_those_being_written_stay(cache):
    _, path = kept()
    old, new = (path.parent / f".{'a' * 48}.{digit * 12}.tmp" for digit in "01")
    old.touch(), new.touch()
    os.utime(old, (0, 0))
    with tg.config(cache_size="1 MB"):
        kept("two")
    assert (old.exists(), new.exists()) == (False, True)


def test_the_key_follows_the_compilers_source(tmp_path, monkeypatch):
    source = tmp_path / "pass.py"

    def key_with(text, imported_after):
        source.write_text(text)
        monkeypatch.setattr(configuration, "IMPORTED_AT", source.stat().st_ctime_ns + (1 if imported_after else -1))
        return disk.key_for("f")

    monkeypatch.setattr(keys, "_PACKAGE", str(tmp_path))
    for name in ("_sources", "_compiler"):
        monkeypatch.setattr(keys, name, getattr(keys, name).__wrapped__)
    with tg.config(cache=tmp_path / "cache"):
        key = key_with("x = 1", True)
        assert key == key_with("x = 1", True) != key_with("x = 2", True)
        assert key_with("x = 1", False) is None
        disk.keep(key, ENTRY)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("text", "size"), [(123, 123), ("2 GiB", 2 << 30), ("1.5gb", 1_500_000_000), ("40 kB", 40_000)]
)
def test_sizes(text, size):
    with tg.config(cache_size=text):
        assert tg.config.cache_size == size


@pytest.mark.parametrize(
    "setting", [{"cache_size": x} for x in (0, -1, "big", "5 PB", "9" * 400, True)] + [{"cache": 3}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=r"config\.cache"), tg.config(**setting):
        pass
