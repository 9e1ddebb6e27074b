import errno
import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradkiln.ir.support import cache_folder
from gradkiln.ir.support.cache_folder import KERNEL, PLAN, CacheFolder, Stored, cache_path

from support.mutations import of_bytes, of_json
from support.paths import STORED

ENTRY = Stored({"text": "a\nb"}, [b"one\n", b"", b"three"])


@pytest.fixture
def folder(tmp_path):
    made = CacheFolder(tmp_path / "a" / "compiled", "scope")
    assert made.prepare()
    return made


def written(folder, key="key", entry=ENTRY):
    before = set(folder.path.iterdir())
    folder.write(PLAN, key, entry)
    (path,) = set(folder.path.iterdir()) - before
    return path


def test_the_variable_moves_it_or_turns_it_off(monkeypatch, tmp_path):
    assert cache_path() is None
    monkeypatch.setenv("GRADKILN_CACHE", str(tmp_path / "named"))
    assert cache_path() == tmp_path / "named/compiled"
    monkeypatch.delenv("GRADKILN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_path() == tmp_path / "gradkiln/compiled"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_path() == tmp_path / ".cache/gradkiln/compiled"


def test_without_a_home_no_folder_is_named_for_it(tmp_path, caplog):
    assert not CacheFolder(tmp_path / "~/.cache/compiled").prepare()
    assert "no home folder" in caplog.text and not list(tmp_path.iterdir())


def test_an_entry_is_private_and_found_by_its_scope_kind_and_key(folder):
    path = written(folder)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder.path, path)] == [0o700, 0o600]
    assert folder.read(PLAN, "key") == ENTRY
    others = folder.read(KERNEL, "key"), folder.read(PLAN, "yek"), CacheFolder(folder.path).read(PLAN, "key")
    assert others == (None, None, None)


def test_no_changed_or_missing_byte_goes_unseen(folder, caplog):
    path = written(folder)
    good = path.read_bytes()
    for place in range(len(good)):
        for bad in (good[:place], good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :]):
            path.write_bytes(bad)
            assert folder.read(PLAN, "key") is None
    assert caplog.text.count("damaged") == 1


def test_a_stored_entry_is_read_and_written_as_it_was(folder):
    """A driver's pipelines are kept under no version of ours, so their entries outlive an upgrade."""
    (kept,) = (STORED / "version-1" / "cache").iterdir()
    assert (written(folder).name, folder.read(PLAN, "key")) == (kept.name, ENTRY)
    assert (folder.path / kept.name).read_bytes() == kept.read_bytes()


def test_an_entry_of_another_form_is_damage_even_under_its_checksum(folder):
    path = written(folder)
    body = b"".join(ENTRY.blobs)
    lines = [*of_json([ENTRY.facts, [4, 0, 5]]), b"[" * 100_000]
    for data in [*of_bytes(path.read_bytes()[32:]), *(line + b"\n" + body for line in lines)]:
        path.write_bytes(hashlib.sha256(path.name.encode() + data).digest() + data)
        found = folder.read(PLAN, "key")
        assert found is None or b"".join(found.blobs) == data.partition(b"\n")[2]


def test_an_entry_past_the_limit_is_not_read(folder, caplog):
    with open(path := written(folder), "r+b") as file:
        file.truncate(cache_folder.MOST_BYTES + 1)
    assert folder.read(PLAN, "key") is None and "damaged" in caplog.text
    path.unlink()


def test_an_entry_under_another_name_or_a_pipe_is_damage(folder, caplog):
    first, second = written(folder, 1), written(folder, 2)
    first.replace(second)
    os.mkfifo(first, 0o600)
    assert [folder.read(PLAN, key) for key in (1, 2)] == [None, None] and "damaged" in caplog.text


def test_what_others_may_write_is_not_read(folder, caplog):
    written(folder).chmod(0o620)
    assert folder.read(PLAN, "key") is None
    folder.path.chmod(0o702)
    assert not folder.prepare() and caplog.text.count("other users may write") == 2


def test_what_another_user_owns_is_not_read(folder, caplog, monkeypatch):
    written(folder)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert folder.read(PLAN, "key") is None
    assert not folder.prepare() and caplog.text.count("another user owns it") == 2


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_warns_once_and_still_serves(folder, caplog, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    path = written(folder)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    for key in range(3):
        folder.write(PLAN, key, ENTRY)
    assert caplog.text.count(os.strerror(code)) == 1
    assert list(folder.path.iterdir()) == [path] and folder.read(PLAN, "key") == ENTRY


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_FILES"])
def test_the_least_recently_used_go_first_and_only_our_own(folder, monkeypatch, limit):
    paths, other = [written(folder, key) for key in range(5)], folder.path / "notes.plan"
    other.write_text("mine")
    for age, path in enumerate([other, *paths]):
        os.utime(path, (age, age))
    folder.read(PLAN, 0)
    monkeypatch.setattr(cache_folder, limit, 3 * (paths[0].stat().st_size if "BYTES" in limit else 1))
    folder.trim()
    assert set(folder.path.iterdir()) == {other, paths[0], paths[3], paths[4]}


def test_one_entry_cannot_push_out_all_the_others(folder, monkeypatch, caplog):
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 1000)
    folder.write(PLAN, "key", Stored(None, [bytes(600)]))
    assert not folder.files() and "more than half" in caplog.text


def test_writers_readers_and_clearing_at_once_give_whole_entries_or_none(folder, caplog):
    entry = Stored(1, [bytes(200_000)])

    def work(number):
        folder.write(PLAN, "key", entry)
        for file in folder.files() if number % 5 == 0 else ():
            folder.remove(file)
        return folder.read(PLAN, "key") in (entry, None)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))
    assert not caplog.text
