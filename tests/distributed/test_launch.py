"""The launcher's variables and what libtpu is told. The TPU host is faked, and nothing connects."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.tpu.distributed import set_tpu_launch_env, topology_aware_mesh

from deferfuse import ConfigurationError
from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import chips, slices
from deferfuse.backends.tpu.slices import ADDRESSES, TOPOLOGY
from deferfuse.tpu.distributed import meshes
from deferfuse.tpu.distributed.__main__ import main
from tests.support import ROOT

FOUR = "a:1,a:2,b:3,b:4"
TWO_HOSTS = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}


@pytest.fixture
def machine(monkeypatch):
    """Gives the machine an empty environment and no chips. Call it to change either."""

    def fit(count=0, generation="v5e", **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(slices, "attached_chips", lambda: (count, generation if count else ""))
        monkeypatch.setattr(chips, "count", lambda: count)

    monkeypatch.setattr(slices, "_place", None)
    fit()
    return fit


@pytest.fixture
def libtpu(machine, monkeypatch, tmp_path):
    """Opens the faked device, and returns the environment that libtpu would have seen."""
    monkeypatch.setattr(chips, "PROCESSES", tmp_path)
    monkeypatch.setattr(targets, "has_libtpu", lambda: True)
    monkeypatch.setattr(client.jax_internals, "has_started", lambda: False)
    monkeypatch.setattr(client.jax, "local_devices", lambda backend: [dict(os.environ)])
    return lambda: client._discover()[1]


def test_a_shell_evaluates_the_command():
    script = f"""
        eval $({sys.executable} -m torch.tpu.distributed --nproc_per_node 2 | sed 's/^/export /')
        printenv {TOPOLOGY} {ADDRESSES} WORLD_SIZE NNODES NODE_RANK MASTER_ADDR MASTER_PORT
    """
    variables = {"TPU_WORKER_HOSTNAMES": "a, ::1", "NODE_RANK": "1", "DEFERFUSE_PLATFORM": "cpu"}
    ended = subprocess.run(
        ["sh", "-c", script], env=os.environ | variables, cwd=ROOT, capture_output=True, text=True
    )
    addresses = "a:8476,a:8477,[::1]:8476,[::1]:8477"
    assert ended.stdout.split() == ["4,1,1", addresses, "4", "2", "1", "a", "29500"]
    assert not ended.stderr


@pytest.mark.parametrize("text", ["$(id)", "1;id", "a b:1", "a\nb:1", "`id`:1", "*", "[::1%;]:1"])
@pytest.mark.parametrize(
    "name",
    [TOPOLOGY, ADDRESSES, *TWO_HOSTS, "WORLD_SIZE", "NNODES", "MASTER_ADDR", "MASTER_PORT"],
)
def test_a_bad_value_is_named_and_never_printed(machine, capsys, name, text):
    machine(4, **TWO_HOSTS | {name: text})
    with pytest.raises(SystemExit, match="1"):
        main([])
    output, errors = capsys.readouterr()
    assert not output and name in errors


def test_help_is_not_printed_where_a_shell_would_run_it(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    output, errors = capsys.readouterr()
    assert not output and "--nnodes" in errors


@pytest.mark.parametrize(
    ("count", "generation", "hosts", "topology"),
    [
        (1, "v6e", 1, "1,1,1"),
        (2, "v5p", 1, "1,2,1"),
        (4, "v5e", 1, "2,2,1"),
        (8, "v6e", 1, "2,4,1"),
        (4, "v6e", 8, "4,8,1"),
        (4, "v4", 2, "2,2,2"),
        (4, "v5p", 8, "2,4,4"),
        (8, "tpu7x", 1, "2,2,1,2"),
        (8, "tpu7x", 4, "2,2,4,2"),
    ],
)
def test_the_slice_follows_from_the_chips(machine, count, generation, hosts, topology):
    names = ",".join(f"host{number}" for number in range(hosts))
    machine(count, generation, TPU_WORKER_HOSTNAMES=names, JOB_COMPLETION_INDEX="0")
    set_tpu_launch_env()
    assert os.environ[TOPOLOGY] == topology
    assert int(os.environ["WORLD_SIZE"]) == len(slices.read().addresses) == count * hosts
    assert os.environ[ADDRESSES].startswith("localhost:" if hosts == 1 else "host0:8476,host0:8477")


def test_values_that_are_set_are_kept(machine):
    machine(4, **{TOPOLOGY: " 1x4 "})
    set_tpu_launch_env(nnodes=1, nproc_per_node=4)
    first = dict(os.environ)
    set_tpu_launch_env()
    assert os.environ == first and first[TOPOLOGY] == " 1x4 " and first["WORLD_SIZE"] == "4"
    machine(4, "v5p", TPU_TOPOLOGY="2x1x4", MASTER_ADDR="c", **TWO_HOSTS)
    set_tpu_launch_env()
    assert (os.environ[TOPOLOGY], os.environ["MASTER_ADDR"]) == ("2,1,4", "c")
    machine(2, **{ADDRESSES: FOUR})
    set_tpu_launch_env()
    assert os.environ == {ADDRESSES: FOUR, TOPOLOGY: "2,2,1", "WORLD_SIZE": "4"}


def test_off_a_tpu_the_default_fits_any_job(machine):
    set_tpu_launch_env()
    assert (os.environ[TOPOLOGY], os.environ["WORLD_SIZE"]) == ("1,1,1", "1")
    slices.take_place(2, 3)
    with pytest.raises(ConfigurationError, match="has 1 devices, but WORLD_SIZE is 3"):
        slices.libtpu_variables()
    set_tpu_launch_env(nproc_per_node=3)
    assert (os.environ[TOPOLOGY], os.environ["WORLD_SIZE"]) == ("3,1,1", "3")


def test_workers_that_each_decide_agree(machine):
    for rank in "01":
        machine(4, RANK=rank, WORLD_SIZE="2")
        set_tpu_launch_env()
        assert os.environ[ADDRESSES] == "localhost:8476,localhost:8477"


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({TOPOLOGY: "2,2,1", "WORLD_SIZE": "2"}, {}, "has 4 devices, but WORLD_SIZE is 2"),
        ({TOPOLOGY: "2,2,1"}, {"nproc_per_node": 2}, "has 4 devices, but 1 x 2 processes"),
        ({"WORLD_SIZE": "4"}, {"nproc_per_node": 2}, "WORLD_SIZE is 4, but 1 x 2"),
        ({}, {"nproc_per_node": 8}, "has 4 TPU devices, too few"),
        ({}, {"nproc_per_node": 3}, "No shape is known for a v5e slice of 3"),
        ({}, {"nproc_per_node": 0}, "nproc_per_node must be a positive integer"),
        ({}, {"nnodes": 2}, "TPU_WORKER_HOSTNAMES names 0"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, {}, "Set NODE_RANK"),
        ({**TWO_HOSTS, "NODE_RANK": "2"}, {}, "NODE_RANK='2' is not valid"),
        ({**TWO_HOSTS, "WORLD_SIZE": "3"}, {}, "cannot be spread"),
    ],
)
def test_a_job_that_cannot_be_sets_nothing(machine, variables, options, message):
    machine(4, **variables)
    with pytest.raises(ValueError, match=message):
        set_tpu_launch_env(**options)
    assert os.environ == variables


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({TOPOLOGY: "2x2x1"}, f"{TOPOLOGY}=2,2,1 has 4 devices, but WORLD_SIZE is 2"),
        ({TOPOLOGY: "1,1,1"}, "has 1 devices, but WORLD_SIZE is 2"),
        ({ADDRESSES: FOUR}, "has 4 addresses, but WORLD_SIZE is 2"),
        ({TOPOLOGY: "2,1,1", ADDRESSES: FOUR}, "has 4 addresses, but .* has 2 devices"),
        *[({TOPOLOGY: text}, f"{TOPOLOGY}=.* is not valid") for text in ("2,0", "2,,1", "two")],
        ({ADDRESSES: "a:1,b"}, "entry 2, 'b', is not host:port"),
        ({ADDRESSES: "a:1,,b:2"}, "entry 2, '', is not host:port"),
        ({ADDRESSES: "a:1;b:2"}, "entry 1, 'a:1;b:2', is not host:port"),
        ({ADDRESSES: "a:1,b:65536"}, "needs a port"),
        ({ADDRESSES: "a:1,A:01"}, "is there twice"),
    ],
)
def test_a_process_group_refuses_a_wrong_slice_before_it_waits(machine, variables, message):
    machine(**variables)
    with pytest.raises(ConfigurationError, match=message):
        dist.init_process_group("tpu_dist", store=dist.HashStore(), rank=0, world_size=2)
    assert not dist.is_initialized()
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(ConfigurationError, match=message):
        client._discover()


def test_libtpu_is_told_its_place_and_nothing_is_left_behind(machine, libtpu):
    # Kubernetes describes one process for each host.
    ambient = {"TPU_PROCESS_PORT": "8471", "TPU_HOST_BOUNDS": "1,2,1"}
    given = {TOPOLOGY: "2x2", ADDRESSES: FOUR, "WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}
    machine(2, **given, **ambient)
    assert libtpu() == given | {
        "CLOUD_TPU_TASK_ID": "3",
        "TPU_PROCESS_ADDRESSES": FOUR,
        "TPU_PROCESS_PORT": "4",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_HOST_BOUNDS": "2,2,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
        "TPU_VISIBLE_CHIPS": "1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": "--xla_tpu_use_enhanced_launch_barrier=false",
    }
    assert os.environ == given | ambient


@pytest.mark.parametrize(
    ("chosen", "chip"),
    [({}, "1"), ({"TPU_VISIBLE_CHIPS": "5"}, "5"), ({"TPU_VISIBLE_DEVICES": "4,6"}, "6")],
)
def test_a_spawned_worker_has_its_rank_from_the_group(machine, libtpu, chosen, chip):
    machine(8, **{TOPOLOGY: "1,2,1,2", ADDRESSES: FOUR}, **chosen)
    assert "TPU_PROCESS_ADDRESSES" not in libtpu()
    slices.take_place(3, 4)
    seen = libtpu()
    assert (seen["TPU_VISIBLE_CHIPS"], seen["CLOUD_TPU_TASK_ID"]) == (chip, "3")
    assert seen["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1,1"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0"}, f"also needs {ADDRESSES}"),
        ({"RANK": "4", ADDRESSES: FOUR}, "RANK='4' is not valid"),
        ({"RANK": "2", "LOCAL_RANK": "2", ADDRESSES: FOUR, "TPU_VISIBLE_CHIPS": "0,1"}, "no chip"),
    ],
)
def test_a_rank_with_no_place_is_refused(machine, libtpu, variables, message):
    machine(4, **{TOPOLOGY: "2,2,1"}, **variables)
    with pytest.raises(ConfigurationError, match=message):
        libtpu()


def test_the_device_module_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(torch.tpu)) is torch.tpu


def ascends(ranks):
    return all((ranks.diff(dim=axis) > 0).all() for axis in range(ranks.dim()))


@pytest.mark.skipif(not targets.has_libtpu(), reason="libtpu describes the slice")
def test_a_meshs_last_axis_runs_along_the_slice():
    # Each host's four ranks are a square, so four ranks in a row are not a line.
    by_host = sorted(
        targets.devices("v5e", (4, 4)), key=lambda chip: [each // 2 for each in chip.coords]
    )
    ranks = meshes.lay_out((4, 4), by_host)
    assert sorted(ranks.flatten().tolist()) == list(range(16)) and ascends(ranks)
    for line in [*ranks, *ranks.t()]:
        xs, ys, _ = map(set, zip(*[by_host[rank].coords for rank in line], strict=True))
        assert sorted([len(xs), len(ys)]) == [1, 4]
    for shape in [(16,), (2, 8), (8, 2), (2, 2, 4), (1, 16)]:
        ranks = meshes.lay_out(shape, [by_host[rank] for rank in torch.randperm(16)])
        assert ranks.shape == shape and ranks.unique().numel() == 16 and ascends(ranks)


def test_a_mesh_needs_a_group_and_a_shape_that_fits(machine):
    with pytest.raises(RuntimeError, match="must be initialized"):
        topology_aware_mesh((1,))
    dist.init_process_group("tpu_dist", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert topology_aware_mesh((1, 1)).tolist() == [[0]]
        for shape in [(2,), (-1, -1), ()]:
            with pytest.raises(ValueError, match="product 1"):
                topology_aware_mesh(shape)
        with pytest.raises(TypeError, match="sequence of integers"):
            topology_aware_mesh(1)
    finally:
        dist.destroy_process_group()


def test_torchtpus_variables_choose_the_ports_and_the_size(machine):
    machine(4, TORCH_TPU_BASE_PORT="8070", TORCH_TPU_DEVICES_PER_HOST="2")
    set_tpu_launch_env()
    assert os.environ[ADDRESSES] == "localhost:8070,localhost:8071"
