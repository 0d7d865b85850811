import sys

import numpy as np
import pytest
import torch
from jax import lax

from deferfuse.ops.registry import LOWERINGS
from deferfuse.record.recorder import Recorder


@pytest.fixture
def erfc_lowered_as(monkeypatch):
    """Gives erfc another lowering, since the real ones all compile."""

    def replace(function):
        monkeypatch.setitem(vars(LOWERINGS[torch.ops.aten.erfc.default]), "function", function)
        Recorder.forget_signatures()

    yield replace
    Recorder.forget_signatures()


@pytest.fixture
def erfc_aborts(erfc_lowered_as):
    erfc_lowered_as(lambda x: lax.tanh(lax.complex(x.astype(np.float64), x.astype(np.float64))))


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a script, and undoes what running it in this process changes."""
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.tpu, "eager_mode", torch.tpu.eager_mode)

    def write(*lines):
        (tmp_path / "train.py").write_text("\n".join(["import torch, deferfuse", *lines]))
        return str(tmp_path / "train.py")

    return write


@pytest.fixture(params=["v6e", "h100"])
def target(request):
    request.getfixturevalue("libtpu" if request.param == "v6e" else "gpu_compiler")
    return request.param
