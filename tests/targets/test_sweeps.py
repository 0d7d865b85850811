"""The slices of the two TPU sweeps that CI has time for."""

import numpy as np
import pytest
import torch
from jax import lax

import deferfuse
from deferfuse.backends.pjrt import client
from deferfuse.diagnostics.findings import findings
from deferfuse.diagnostics.survey import planning_for
from deferfuse.runtime.compiling import building
from tests.lowerings import cases, leaks, sweep
from tests.models import for_targets
from tests.support import on_device, run_python

pytestmark = pytest.mark.usefixtures("fused", "libtpu")


def test_lowerings_that_a_tpu_finds_hard_compile_in_five_dtypes():
    main = "import sys; from tests.lowerings.__main__ import main; sys.exit(main())"
    entries = "floor_divide mm eq argmax trace linalg.det multinomial_with_replacement"
    output = run_python(main, *entries.split(), "--samples", 2, "--again").output
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    assert len(rows) == 5 and all(int(row[2]) > 0 for row in rows)


def test_the_sweep_finds_a_refusal_among_others_and_a_leak(erfc_lowered_as):
    erfc_lowered_as(lambda x: lax.dot(x.astype(np.int64), x.astype(np.int64)))
    x = on_device(4, 4)
    found = [cases.Case("test", plan) for plan in cases.plans_of(lambda: x.neg().erfc().abs())]
    lines = list(sweep.problems("v6e", found))
    assert len(found) == 3
    assert [line.partition("(")[0] for line in lines] == ["64-BIT test: erfc", "REFUSED test: erfc"]


@pytest.mark.filterwarnings("ignore::deferfuse.FallbackWarning")
def test_complex128_falls_back_but_for_plain_copies():
    def program(device):
        x = torch.arange(6.0).reshape(2, 3).to(device).to(torch.complex128) + 1j
        x[:, 1].log_()
        x[0].copy_(torch.ones(3).to(device))
        return x.clone(), x.to(torch.complex64)

    with planning_for("v6e"):
        results = program("tpu")
        copy = results[0].clone()
        assert deferfuse.compile_for("v6e", copy).fits
    torch.testing.assert_close((copy, results[1]), program("cpu"), check_device=False)
    assert {"aten::add", "aten::log_"} <= deferfuse.stats().fallbacks.keys()


def test_a_training_step_compiles_with_64_bits_only_for_the_users_integers():
    survey = for_targets.training_step(
        lambda: for_targets.llama_task(width=16, heads=2, length=8), "tpu7x"
    )
    assert not for_targets.problems_of(findings("tpu7x", survey))
    for sighting in survey.graphs.values():
        with client.aiming_at("tpu7x"):
            module, _ = building.lower(sighting.program)
        assert not leaks.wide_arithmetic(module, wide_integers=True)
        assert all(dtype.itemsize <= 4 for dtype in sighting.program.vectors)


def test_a_tiny_model_compiles_forward():
    from tests.models.catalog import TINY

    assert not for_targets.problems_of(
        findings("v6e", for_targets.forward_pass(TINY["vit"], "v6e"))
    )
