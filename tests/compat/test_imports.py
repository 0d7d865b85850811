"""Adapters are applied whichever of a library and deferfuse is imported first."""

import importlib
import sys

import pytest

from deferfuse import integrations
from deferfuse.compat.imports import when_imported
from tests.support import run_python


@pytest.fixture
def write_library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "some_library.py").write_text(source)
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("some_library", None)


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_a_hook_gets_the_finished_module_once(write_library, monkeypatch, moment):
    seen = []

    def watch(now):
        if now == moment:
            when_imported({"some_library": lambda module: seen.append(module.last)})

    monkeypatch.setattr(sys, "watch", watch, raising=False)
    write_library("import sys\nsys.watch('during')\nlast = 5")
    watch("before")
    assert importlib.util.find_spec("some_library") and not seen
    module = importlib.import_module("some_library")
    watch("after")
    assert seen == [5] and type(module.__spec__) is importlib.machinery.ModuleSpec


def test_a_failed_import_keeps_its_error_and_can_be_tried_again(write_library):
    seen = []
    when_imported({"some_library": seen.append})
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("some_library")
    write_library("1 / 0")
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("some_library")
    write_library("mended = True")
    assert [importlib.import_module("some_library")] == seen


def test_a_release_that_an_adapter_does_not_know_still_imports(write_library):
    write_library("")
    when_imported({"some_library": lambda module: integrations._adapt("safetensors", module)})
    with pytest.warns(UserWarning, match="could not tell some_library .*safe_open"):
        importlib.import_module("some_library")


def test_a_library_that_is_the_first_to_import_torch(tmp_path):
    code = """
        import sys
        from safetensors.torch import load_file, save_file
        assert not {"jax", "transformers", "lightning", "fbgemm_gpu"} & set(sys.modules)
        save_file({}, sys.argv[1])
        assert load_file(sys.argv[1], device="tpu") == {}
    """
    run_python(code, tmp_path / "file")
