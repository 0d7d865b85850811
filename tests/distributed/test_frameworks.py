"""FSDP2, DTensor and checkpoints, under their real launchers."""

import re
import shlex
import sys

import pytest
from torch.testing import assert_close

from tests.distributed import framework_checks, ranks, sharding_checks
from tests.distributed.framework_checks import EXAMPLES, STEPS, cpu_losses

CHECKS = ranks.names_in(framework_checks)
QUICK = ["check_the_sum_of_ranks", "check_fsdp", "check_tensor_parallelism"]
TINY = [f"--steps={STEPS}", "--layers=1"]
# Two hosts with a cable between them, inside namespaces that end with the command.
TWO_HOSTS = """
    set -e
    mount -t tmpfs tmpfs /run
    for n in 0 1; do ip netns add host$n; done
    ip link add cable netns host0 type veth peer name cable netns host1
    for n in 0 1; do
        ip -n host$n address add 10.77.0.1$n/24 dev cable
        ip -n host$n link set cable up
        ip -n host$n link set lo up
    done
    export TPU_WORKER_HOSTNAMES=10.77.0.10,10.77.0.11
    # This shell leads its own process group, so a host that fails can end the other.
    for n in 0 1; do
        { NODE_RANK=$n ip netns exec host$n sh -c "$1" || kill -TERM -$$; } &
    done
    wait
"""


def run_in(namespaces, *command, **variables):
    if not ranks.can_isolate():
        pytest.skip("needs network namespaces")
    [ended] = ranks._finish([ranks._start([*namespaces, *map(str, command)], variables)], 900)
    return ended


def assert_prints(ended, expected):
    assert ended.code == 0, ended.output
    losses = list(map(float, re.findall(r"^loss (\S+)", ended.output, re.MULTILINE)))
    assert_close(losses, expected, rtol=1e-3, atol=0)


def launch(program, size, **variables):
    return ranks.run_program(program, size, ranks.torchrun, seconds=900, **variables)


@pytest.fixture(scope="module")
def two():
    return launch(framework_checks, 2, TEST_ONLY=" ".join(QUICK))


@pytest.fixture(scope="module")
def four():
    return launch(framework_checks, 4)


@pytest.fixture(scope="module")
def sharding(tmp_path_factory):
    return launch(sharding_checks, 2, TEST_FOLDER=tmp_path_factory.mktemp("sharding"))


@pytest.mark.smoke
@pytest.mark.parametrize("name", QUICK)
def test_two_ranks(two, name):
    two.require(name)


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKS)
def test_four_ranks(four, name):
    four.require(name)


@pytest.mark.long
@pytest.mark.parametrize("name", ranks.names_in(sharding_checks))
def test_sharding(sharding, name):
    sharding.require(name)


@pytest.mark.long
def test_a_checkpoint_of_four_ranks_resumes_on_two(tmp_path):
    half = STEPS // 2
    command = [EXAMPLES / "checkpoints.py", tmp_path, f"--steps={half}", "--layers=1"]
    assert_prints(ranks.torchrun(4, *command), cpu_losses()[:half])
    assert len(list(tmp_path.glob("*.distcp"))) == 4
    assert_prints(ranks.torchrun(2, *command), cpu_losses()[half:])


@pytest.mark.long
def test_two_hosts_of_two_ranks():
    python, names = shlex.quote(sys.executable), QUICK[:2]
    job = f"""
        eval $({python} -m torch.tpu.distributed --nproc_per_node=2 | sed 's/^/export /')
        exec {python} -m torch.distributed.run --nproc_per_node=2 --nnodes=$NNODES \
            --node_rank=$NODE_RANK --master_addr=$MASTER_ADDR --master_port=$MASTER_PORT \
            -m {framework_checks.__name__}
    """
    ended = run_in(["unshare", "-rnm"], "sh", "-c", TWO_HOSTS, "sh", job, TEST_ONLY=" ".join(names))
    for name in names:
        ranks.Outcome(4, [ended]).require(name)
