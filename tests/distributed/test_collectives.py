import pytest

from tests.distributed import collective_checks, named_op_checks, ranks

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


@pytest.mark.parametrize(
    "size", [pytest.param(2, marks=pytest.mark.smoke), pytest.param(4, marks=pytest.mark.long)]
)
def test_torchtpus_own_collectives(size):
    outcome = ranks.run_program(named_op_checks, size)
    for name in ranks.names_in(named_op_checks):
        outcome.require(name)
