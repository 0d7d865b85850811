import os

import pytest

import deferfuse
from deferfuse import config


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1", True),
        ("true", True),
        ("Yes", True),
        (" on ", True),
        ('"1"', True),
        ("OFF", False),
        ("0", False),
        ("", False),
    ],
)
def test_booleans_are_taken_as_people_type_them(monkeypatch, text, value):
    monkeypatch.setenv("TORCH_TPU_DEFER_AND_FUSE", text)
    assert config.defer_and_fuse() is value


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("2k", 2048), ("1.5 MB", 3 * 2**19), ("2GiB", 2**31)]
)
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("DEFERFUSE_TIER2_SIZE", text)
    assert config.tier2_size() == size


@pytest.mark.parametrize(
    ("text", "root"),
    [
        ("~/cache", os.path.expanduser("~/cache")),
        ("file:///a/b/", "/a/b"),
        ("here", os.path.abspath("here")),
        (" GS://a/B ", "gs://a/B"),
    ],
)
def test_tier_3_roots(monkeypatch, text, root):
    monkeypatch.setenv("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", text)
    assert config.tier3_root() == root


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("TORCH_TPU_LAUNCH_BLOCKING", "maybe", config.launch_blocking),
        ("DEFERFUSE_FAST_PATH", "2", config.fast_path),
        ("DEFERFUSE_PLATFORM", "gpu", config.platform),
        ("DEFERFUSE_TIER3_SIZE", "-1", config.tier3_size),
        ("WORLD_SIZE", "many", config.world_size),
        ("TORCH_TPU_TIER2_COMPILATION_CACHE", "../up", lambda: config.tier2_name(None)),
        ("TORCH_TPU_TIER2_COMPILATION_CACHE", "..", lambda: config.tier2_name(None)),
        ("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", "gz://bucket", config.tier3_root),
        ("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", "gs:/bucket", config.tier3_root),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, text, read):
    monkeypatch.setenv(name, text)
    with pytest.raises(deferfuse.ConfigurationError, match=f"{name}.*Set it to"):
        read()
