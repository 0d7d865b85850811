"""Each row of the table of patches still finds what it was written for."""

import importlib.metadata
import inspect
from collections import Counter

import pytest
import torch
from packaging.requirements import Requirement

from deferfuse.compat import patches
from tests.support import run_python

# torch 2.11 has no such method, and so nothing to guard.
MAY_BE_ABSENT = {"const_data_ptr"}


@pytest.mark.parametrize("patch", patches.TABLE, ids=lambda patch: patch.target)
def test_the_target_is_there_and_takes_what_it_took(patch):
    wanted = Requirement(patch.versions)
    pytest.importorskip(wanted.name)
    if patch is patches.CHUNKED_LOSS and torch.__version__ < "2.13":
        pytest.skip("this torch has no such loss")
    assert wanted.specifier.contains(importlib.metadata.version(wanted.name), prereleases=True)
    if patch.name in MAY_BE_ABSENT and torch.__version__ < "2.12":
        return
    if patch is patches.GRAPHS and not hasattr(torch.accelerator, "Graph"):
        pytest.skip("this torch has no such class")
    if patch is patches.GROUP_TIMEOUT:
        importlib.import_module(patches.TITAN_BACKEND.module)  # its adapter supplies the name
    target = patch.current()
    if patch.parameters is not None:
        expected = patch.parameters.split(", ") if patch.parameters else []
        assert list(inspect.signature(target).parameters)[: len(expected)] == expected


def test_no_target_is_listed_twice():
    assert max(Counter(patch.target for patch in patches.TABLE).values()) == 1


def test_a_program_that_uses_nothing_of_ours_gets_only_the_early_patches():
    code = """
        import torch
        from deferfuse.compat import patches

        def wrapped():
            rows = (each for each in patches.TABLE if each.when.name not in ('LIBRARY', 'RUN'))
            rows = (each for each in rows if each is not patches.CHUNKED_LOSS)
            codes = ((each, each.current().__code__) for each in rows if each.parameters)
            return {each.when.name for each, code in codes if code.co_filename == patches.__file__}

        print(*sorted(wrapped()))
        torch.ones(1, device="tpu")
        print(*sorted(wrapped()))
    """
    assert run_python(
        code, DEFERFUSE_PLATFORM="cpu", CUDA_VISIBLE_DEVICES=""
    ).output.splitlines() == ["IMPORT", "FIRST_USE IMPORT"]
