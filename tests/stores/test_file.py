import errno
import fcntl
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.stores import open_store
from tests.support.stores import load_all, make_chain, save_all, values_of


def stored_bytes(folder):
    return sum(path.stat().st_size for path in (folder / "baton-blocks").glob("[!.]*"))


def test_only_its_user_can_read_it(tmp_path):
    save_all(open_store((tmp_path / "with space").as_uri()), make_chain("a", 2))
    paths = list((tmp_path / "with space").rglob("*"))
    assert len(paths) == 4
    assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_a_folder_that_was_left_open_is_closed(tmp_path):
    save_all(store := open_store(tmp_path.as_uri()), make_chain("a", 1))
    (tmp_path / "baton-blocks").chmod(0o777)
    store.lookup(make_chain("a", 1))
    assert (tmp_path / "baton-blocks").stat().st_mode & 0o777 == 0o700


@pytest.fixture
def give_away(monkeypatch):
    """Makes a path seem to be another user's, which only root could really do."""
    lstat, given = Path.lstat, set()

    def seeming(path):
        status = lstat(path)
        return os.stat_result((*status[:4], status.st_uid + 7 * (path in given), *status[5:]))

    monkeypatch.setattr(Path, "lstat", seeming)
    return given.add


@pytest.fixture
def imposed_owner(monkeypatch):
    """The files that this process makes get an owner that is not its user."""
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)


def not_permitted(*_, **__):
    raise PermissionError(errno.EPERM, "Operation not permitted")


def test_another_users_folder_is_refused_even_if_it_is_open_to_all_and_comes_later(tmp_path, give_away):
    store, blocks = open_store(tmp_path.as_uri()), make_chain("a", 1)
    store.lookup(blocks)
    (folder := tmp_path / "baton-blocks").chmod(0o777)
    give_away(folder)
    for call in (store.lookup, lambda chain: save_all(store, chain), open_store(tmp_path.as_uri()).lookup):
        with pytest.raises(PermissionError, match="another user"):
            call(blocks)
    assert not any(folder.iterdir())


def test_another_users_link_to_a_volume_that_imposes_its_owner_is_refused(tmp_path, imposed_owner, give_away):
    (tmp_path / "volume").mkdir()
    (link := tmp_path / "kv").symlink_to("volume")
    give_away(link)
    with pytest.raises(PermissionError, match="another user"):
        open_store(link.as_uri()).lookup(make_chain("a", 1))


@pytest.mark.parametrize("chmod", [not_permitted, lambda *_, **__: None], ids=["refused", "ignored"])
def test_a_volume_may_impose_its_owner_and_modes(tmp_path, imposed_owner, monkeypatch, caplog, chmod):
    (folder := tmp_path / "baton-blocks").mkdir()
    folder.chmod(0o777)
    monkeypatch.setattr(os, "chmod", chmod)
    save_all(store := open_store(tmp_path.as_uri()), blocks := make_chain("a", 3))
    assert (store.lookup(blocks), load_all(store, blocks)) == ([True] * 3, values_of(blocks))
    assert caplog.text.count("keeps its mode at 777") == 1
    assert len(list(folder.iterdir())) == 4


def test_a_lookup_counts_as_a_use_where_only_the_owner_may_choose_a_time(tmp_path, monkeypatch):
    store, old, used = open_store(f"{tmp_path.as_uri()}?max_size=10000"), make_chain("old", 5), make_chain("used", 5)
    for seconds, blocks in enumerate((used, old)):
        save_all(store, blocks)
        for index in range(5):
            os.utime(tmp_path / "baton-blocks" / blocks.key(index), (seconds, seconds))
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path, *_, ns=None: not_permitted() if ns else utime(path))
    store.lookup(used)
    save_all(store, make_chain("new", 1))
    assert (sum(store.lookup(used)), sum(store.lookup(old))) == (5, 3)


def test_a_read_only_volumes_folder_may_be_the_volumes_owners(tmp_path, imposed_owner, give_away, monkeypatch):
    save_all(open_store(tmp_path.as_uri()), blocks := make_chain("a", 1))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_RDONLY))
    monkeypatch.setattr(Path, "is_mount", lambda path: path == tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", not_permitted)
        assert open_store(tmp_path.as_uri()).lookup(blocks) == [True]
    give_away(tmp_path / "baton-blocks")
    with pytest.raises(PermissionError, match="another user"):
        open_store(tmp_path.as_uri()).lookup(blocks)


def test_eviction_takes_the_least_recently_used_tail_and_no_file_of_the_users(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    store, old, used = open_store(f"{tmp_path.as_uri()}?max_size=10000"), make_chain("old", 5), make_chain("used", 5)
    save_all(store, used)
    save_all(store, old)
    store.lookup(used)
    save_all(store, make_chain("new", 1))
    assert store.lookup(old) == [True, True, True, False, False]
    assert all(store.lookup(used))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_it_recovers_when_its_folder_is_removed(tmp_path):
    store, blocks = open_store((tmp_path / "kv").as_uri()), make_chain("a", 1)
    save_all(store, blocks)
    shutil.rmtree(tmp_path / "kv")
    assert store.lookup(blocks) == [False]
    save_all(store, blocks)
    assert store.lookup(blocks) == [True]


def test_a_tail_that_is_saved_later_still_goes_before_its_head(tmp_path):
    store, blocks = open_store(f"{tmp_path.as_uri()}?max_size=10000"), make_chain("a", 10)
    for index, value in enumerate(values_of(blocks)):
        store.save(blocks, [index], [value])
    save_all(store, make_chain("new", 1))
    assert store.lookup(blocks) == [True] * 8 + [False] * 2


def test_a_read_only_volume_still_serves(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    blocks = make_chain("a", 2)
    open_store(tmp_path.as_uri()).save(blocks, [0], [b"kept"])
    for name in ("utime", "chmod", "mkdir"):
        monkeypatch.setattr(os, name, refuse)
    store = open_store(tmp_path.as_uri())
    assert (store.lookup(blocks), load_all(store, blocks)) == ([True, False], [b"kept"])


WRITER = """
import itertools, sys
from baton.stores import open_store
from tests.support.stores import load_all, make_chain, save_all, values_of

store = open_store(sys.argv[1])
for turn in itertools.count():
    blocks = make_chain(f"{sys.argv[2]}-{turn}", 3)
    save_all(store, blocks, 3000)
    values = load_all(store, blocks)
    assert values == values_of(blocks, 3000)[: len(values)]
    if turn == 100:
        print(flush=True)
"""


def test_many_writers_keep_to_the_limit_and_leave_whole_blocks_when_they_are_killed(tmp_path):
    url, root = f"{tmp_path.as_uri()}?max_size=64KiB", Path(__file__).parents[2]
    commands = [[sys.executable, "-c", WRITER, url, str(writer % 2)] for writer in range(4)]
    with ExitStack() as stack:
        writers = [stack.enter_context(subprocess.Popen(each, stdout=subprocess.PIPE, cwd=root)) for each in commands]
        for writer in writers:
            stack.callback(writer.kill)
        assert all(writer.stdout.readline() for writer in writers)
        for _ in range(50):
            with (tmp_path / "baton-blocks/.bytes").open() as ledger:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                assert 32 * 1024 < stored_bytes(tmp_path) <= 64 * 1024
            time.sleep(0.01)
        assert [writer.poll() for writer in writers] == [None] * 4
    for path in (tmp_path / "baton-blocks").glob("ns-*"):
        assert path.read_bytes() == (bytes.fromhex(path.name[3:]) * 100)[:3000]

    save_all(open_store(url), blocks := make_chain("after", 3))
    assert load_all(open_store(url), blocks) == values_of(blocks)
