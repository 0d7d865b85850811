import errno
import os
import platform
import signal
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch

import deferfuse
from deferfuse.backends.pjrt import client
from deferfuse.cache import entry, tiers
from deferfuse.cache.folder import Folder, PrivateFolder
from deferfuse.cache.key import CacheKey
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.cache.tiers import DistantTier, Tier
from deferfuse.runtime.compiling import building
from deferfuse.runtime.runtime import runtime
from tests.support import on_device, start_python

KEY, OTHER_KEY = CacheKey(1, -2, 3), CacheKey(1, -2, 4)


@pytest.fixture
def run_with(monkeypatch):
    """Run one op as a new process with these tiers would, and return its compiles."""
    on_device(1)  # starting the device sets the tiers

    def run(*shared):
        monkeypatch.setattr(runtime._pool, "tiers", list(shared))
        monkeypatch.setattr(runtime._pool, "tier1", RecentlyUsed(2**30))
        deferfuse.reset_stats()
        x = on_device(3)
        torch.testing.assert_close(x.exp().cpu(), x.cpu().exp())
        runtime._pool.flush()
        return deferfuse.stats().compiles

    return run


def sealed_nonsense(data, path):
    parts = [int(part, 16) for part in path.stem.split("-")]
    return entry.seal(CacheKey(*(part - (part >> 63 << 64) for part in parts)), b"[]\nnonsense")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, path: data[: len(data) // 2],
        lambda data, path: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data, path: b"",
        lambda data, path: b"a file of someone else's",
        lambda data, path: data[:8] + bytes([entry.FORMAT_VERSION + 1]) + data[9:],
        lambda data, path: entry.seal(OTHER_KEY, b"[]\n"),
        sealed_nonsense,
    ],
)
def test_a_bad_entry_is_a_miss_and_is_replaced(run_with, tmp_path, damage):
    tier = DistantTier(3, Folder(tmp_path, 2**30))
    assert run_with(tier) == 1
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes(), path))
    assert [run_with(tier), run_with(tier)] == [1, 0]


def test_a_tier_2_hit_reaches_a_tier_3_that_lacks_it(run_with, tmp_path):
    near = Tier(2, PrivateFolder(tmp_path / "user" / "name", 2**30))
    far = DistantTier(3, Folder(tmp_path / "far", 2**30))
    assert [run_with(near), run_with(near, far), run_with(far)] == [1, 0, 0]


def test_the_key_holds_the_chip_the_features_and_the_versions(monkeypatch):
    options_key = building.options_key.__wrapped__
    keys = {options_key()}
    changes = [
        (client.jaxlib, "__version__", "0.0.1"),
        (torch, "__version__", "2.0"),
        (building.ops, "source_version", lambda: 1),
    ]
    if client.backend().name == "cpu":
        changes.append((platform, "machine", lambda: "another"))
    for change in changes:
        monkeypatch.setattr(*change)
        keys.add(options_key())
    assert len(keys) == len(changes) + 1


def test_a_folder_evicts_the_least_recently_used(tmp_path):
    tier, keys = Tier(3, Folder(tmp_path, 3500)), [CacheKey(0, 0, each) for each in range(4)]
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate(keys[:3]):
        tier.put(key, bytes(1000))
        os.utime(tmp_path / entry.file_name(key), (age, age))
    tier.get(keys[0])
    tier.put(keys[3], bytes(1000))
    assert [tier.get(key) is not None for key in keys] == [True, False, True, True]
    assert (tmp_path / "notes.txt").exists()


def cache_warnings(caught):
    return [str(each.message) for each in caught if each.category is deferfuse.CacheWarning]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_warns_once_and_still_serves(
    run_with, tmp_path, monkeypatch, recwarn, code
):
    def write_half(path, data):
        path.write_text("half")
        raise OSError(code, os.strerror(code))

    tier = DistantTier(3, Folder(tmp_path, 2**30))
    tier.put(KEY, b"kept")
    tier.flush()
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert [run_with(tier), run_with(tier)] == [1, 1]
    assert len(cache_warnings(recwarn)) == 1
    assert tier.get(KEY) == b"kept" and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("method", ["size", "write"])
def test_a_store_that_hangs_costs_one_warning(run_with, tmp_path, monkeypatch, recwarn, method):
    release, calls = threading.Event(), []
    monkeypatch.setattr(tiers, "ANSWER_SECONDS", 0.5)
    monkeypatch.setattr(Folder, method, lambda *_: calls.append(release.wait(60)))
    tier = DistantTier(3, Folder(tmp_path, 2**30))
    assert [run_with(tier), run_with(tier)] == [1, 1]
    assert not calls, "the run waited for the store"
    release.set()
    assert len(cache_warnings(recwarn)) == 1


def test_a_cache_warning_is_not_fatal_where_warnings_are_errors(run_with, tmp_path):
    (tmp_path / "file").touch()
    with warnings.catch_warnings(action="error", category=deferfuse.CacheWarning):
        assert run_with(DistantTier(3, Folder(tmp_path / "file" / "below", 2**30))) == 1


HOLD = """
    import fcntl, sys, time
    lock = open(sys.argv[1], "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    print("held", flush=True)
    time.sleep(60)
"""


def test_a_stuck_writer_costs_a_bounded_wait_and_a_killed_one_none(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(tiers, "LOCK_SECONDS", 0.2)
    folder = PrivateFolder(tmp_path / "name", 2**30)
    folder.path.mkdir(mode=0o700)
    with start_python(HOLD, folder.path / f"{entry.file_name(KEY)}.lock") as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with Tier(2, folder).building(KEY):
                assert len(cache_warnings(recwarn)) == 1
        finally:
            holder.send_signal(signal.SIGKILL)
    with Tier(2, folder).building(KEY):
        assert len(cache_warnings(recwarn)) == 1


def test_a_long_compile_is_waited_for(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(tiers, "LOCK_SECONDS", 0.8)
    builder, waiter = (Tier(2, PrivateFolder(tmp_path / "name", 2**30)) for _ in range(2))

    def wait():
        with waiter.building(KEY):
            return waiter.get(KEY)

    with builder.building(KEY):
        found = tiers.in_background(wait)
        time.sleep(2)
        builder.put(KEY, b"code")
    assert found.result(60) == b"code" and not cache_warnings(recwarn)


def test_connecting_may_take_longer_than_an_answer(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(tiers, "ANSWER_SECONDS", 0.5)
    Tier(3, folder := Folder(tmp_path, 2**30)).put(KEY, b"code")
    monkeypatch.setattr(Folder, "connect", lambda _: time.sleep(1))
    assert DistantTier(3, folder).get(KEY) == b"code" and not cache_warnings(recwarn)


def test_of_hosts_that_miss_together_only_the_first_writes(tmp_path):
    hosts = [Tier(3, Folder(tmp_path, 2**30)) for _ in range(3)]
    assert not any(host.get(KEY) for host in hosts)
    for number, host in enumerate(hosts):
        host.put(KEY, b"of host %d" % number)
    assert hosts[2].get(KEY) == b"of host 0"


@pytest.mark.parametrize("flaw", ["owner", "writable", "link"])
def test_a_tier_2_folder_that_others_control_is_not_trusted(tmp_path, monkeypatch, flaw):
    folder = tmp_path / "name"
    Tier(2, PrivateFolder(folder, 2**30)).put(KEY, b"code")
    assert Tier(2, PrivateFolder(folder, 2**30)).get(KEY) == b"code"
    if flaw == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    elif flaw == "writable":
        folder.chmod(0o777)
    else:
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    with pytest.warns(deferfuse.CacheWarning, match="not trusted"):
        assert Tier(2, PrivateFolder(folder, 2**30)).get(KEY) is None


@pytest.mark.parametrize(
    ("variables", "numbers"),
    [
        ({}, []),
        ({"WORLD_SIZE": "2"}, [2]),
        ({"TORCH_TPU_TIER2_COMPILATION_CACHE": "mine"}, [2]),
        ({"TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": "~/cache"}, [2, 3]),
        (
            {
                "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": "gs://a/b",
                "TORCH_TPU_TIER2_COMPILATION_CACHE": " Disabled ",
            },
            [3],
        ),
    ],
)
def test_which_tiers_are_on(monkeypatch, variables, numbers):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [tier.number for tier in tiers.configured_tiers()] == numbers
