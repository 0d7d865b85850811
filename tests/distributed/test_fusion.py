import pytest

from tests.distributed import fusion_checks, ranks

CHECKS = ranks.names_in(fusion_checks)
SLOW = ("check_ddp_options", "check_compiled_training", "check_the_modules_compile_for_a_slice")
QUICK = [name for name in CHECKS if name not in SLOW]
two = ranks.outcome_fixture(fusion_checks, 2, only=QUICK)
four = ranks.outcome_fixture(fusion_checks, 4, ranks.torchrun)


@pytest.mark.smoke
@pytest.mark.parametrize("name", QUICK)
def test_two_ranks(two, name):
    two.require(name)


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKS)
def test_four_ranks(four, name):
    four.require(name)
