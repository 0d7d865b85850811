"""The cache that is on by default. `tests/__init__.py` turns it off for every other test."""

import json
import os
import stat

import pytest

from deferfuse.cache import tiers
from deferfuse.cli import main
from tests.support import finish, start_python

# The first step's compile counts as long, and the second is short however slow the machine is.
SCRIPT = """
    import json, warnings, torch, deferfuse
    from deferfuse.cache import tiers

    tiers._SECONDS_TO_KEEP, tiers._SECONDS_TO_KEEP_ALL = 0, 1e9
    x = torch.arange(6.0)
    for step in (torch.sin, torch.cos, torch.tan):
        torch.testing.assert_close(step(x.to("tpu")).cpu(), step(x))
        if step is torch.cos:
            tiers._SECONDS_TO_KEEP = 1e9
    print(json.dumps([deferfuse.stats().compiles, deferfuse.stats().tier3_hits]))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A cache folder with nothing but the shim, which would take long to build again."""
    mine = tmp_path / "deferfuse"
    mine.mkdir()
    for each in tiers.config.user_cache_folder().glob("*"):
        if not each.name.startswith("user-"):
            (mine / each.name).symlink_to(each)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DEFERFUSE_USER_CACHE")
    return mine / f"user-{os.geteuid()}"


def run(**variables):
    done = finish(start_python(SCRIPT, **variables))
    return json.loads(done.output), done.errors.count(": CacheWarning: ")


@pytest.mark.smoke
def test_a_second_run_loads_what_took_long_and_the_command_clears_it(home, capsys):
    assert [run(), run()] == [([3, 0], 0), ([1, 2], 0)]
    assert {stat.S_IMODE(each.stat().st_mode) for each in (home, home / "executables")} == {0o700}
    assert run(DEFERFUSE_USER_CACHE="off") == ([3, 0], 0)
    assert main(["cache", "list"]) == 0
    assert "2 entries" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert not list(home.rglob("*.deferfuse"))


def test_a_home_that_cannot_be_written_costs_one_warning(home):
    home.write_text("")  # permissions would not stop root
    assert run() == ([3, 0], 1)


def test_short_compiles_are_kept_once_they_add_up(home):
    [cache] = tiers.configured_tiers()
    assert [cache.keeps(*each) for each in [(0.02, 0.5), (1, 1), (0.02, 5)]] == [False, True, True]


@pytest.mark.parametrize("root", ["disabled", "/shared/executables"])
def test_a_choice_of_tier_3_replaces_it(home, monkeypatch, root):
    monkeypatch.setenv("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", root)
    assert not any(isinstance(each, tiers.UserCache) for each in tiers.configured_tiers())


def test_a_process_with_no_home_does_without_it(home, monkeypatch):
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert tiers.configured_tiers() == []
