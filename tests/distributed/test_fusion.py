import pytest

from tests.distributed import fusion_checks, ranks

CHECKS = ranks.names_in(fusion_checks)
two = ranks.outcome_fixture(fusion_checks, 2)
four = ranks.outcome_fixture(fusion_checks, 4, ranks.torchrun)


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(two, name):
    two.require(name)


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKS)
def test_four_ranks(four, name):
    four.require(name)
