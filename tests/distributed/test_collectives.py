import pytest

from tests.distributed import collective_checks, ranks

CHECKS = ranks.names_in(collective_checks)
two = ranks.outcome_fixture(collective_checks, 2, ranks.torchrun)
four = ranks.outcome_fixture(collective_checks, 4, ranks.torchrun)


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(two, name):
    two.require(name)


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKS)
def test_four_ranks(four, name):
    four.require(name)
