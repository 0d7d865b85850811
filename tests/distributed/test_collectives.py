import pytest

from tests.distributed import collective_checks, ranks

CHECKS = ranks.names_in(collective_checks)
QUICK = [name for name in CHECKS if "slice" not in name]
two = ranks.outcome_fixture(collective_checks, 2, ranks.torchrun, only=QUICK)
four = ranks.outcome_fixture(collective_checks, 4, ranks.torchrun)


@pytest.mark.parametrize("name", QUICK)
def test_two_ranks(two, name):
    two.require(name)


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKS)
def test_four_ranks(four, name):
    four.require(name)
