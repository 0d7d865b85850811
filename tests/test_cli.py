import sys

import pytest

from deferfuse.cache.folder import Folder
from deferfuse.cache.key import CacheKey
from deferfuse.cache.tiers import Tier
from deferfuse.cli import main


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("TORCH_TPU_TIER2_COMPILATION_CACHE", "disabled")
    for index in range(3):
        Tier(3, Folder(tmp_path, 2**30)).put(CacheKey(index, 0, 0), bytes(1000))
    return tmp_path


def test_doctor_passes_and_reports_the_caches(cache, capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "FAILED" not in output and f"tier 3 {cache} (3 files)" in output


def test_doctor_names_a_bad_setting(monkeypatch, capsys):
    monkeypatch.setenv("DEFERFUSE_TIER1_SIZE", "lots")
    assert main(["doctor"]) == 1
    assert "FAILED  caches: DEFERFUSE_TIER1_SIZE" in capsys.readouterr().out


def test_list_and_prune(cache, capsys):
    assert main(["cache", "list"]) == 0
    assert "3 entries" in capsys.readouterr().out
    assert main(["cache", "prune", "--size", "1.5k"]) == 0
    assert len(list(cache.iterdir())) == 1


def test_clear_deletes_only_our_own_entries(cache):
    (cache / "folder").mkdir()
    others = {cache / "folder", cache / "notes.txt", cache / "model.deferfuse"}
    for path in others:
        path.touch()
    assert main(["cache", "clear"]) == 0
    assert set(cache.iterdir()) == others


def test_explain_runs_a_script_with_its_arguments_and_status(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = tmp_path / "my script.py"
    script.write_text("import sys, torch\ntorch.ones(int(sys.argv[2]), device='tpu')\nsys.exit(3)")
    assert (
        main(["explain", "--html", str(tmp_path / "page.html"), str(script), "--size", "53"]) == 3
    )
    assert "my script.py:2: " in capsys.readouterr().out
    assert "53" in (tmp_path / "page.html").read_text()


def test_explain_of_a_missing_script(capsys):
    assert main(["explain", "absent.py"]) == 1
    assert "no script at absent.py" in capsys.readouterr().err
