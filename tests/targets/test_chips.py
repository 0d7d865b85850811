"""What a process does on a TPU host, with the host and JAX's client faked."""

import os
from types import SimpleNamespace

import pytest

import deferfuse
from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import chips

ONE_CHIP = dict.fromkeys(
    (
        "TPU_CHIPS_PER_PROCESS_BOUNDS",
        "TPU_PROCESS_BOUNDS",
        "TPU_CHIPS_PER_HOST_BOUNDS",
        "TPU_HOST_BOUNDS",
    ),
    "1,1,1",
)
OF_A_SLICE = {"TPU_PROCESS_ADDRESSES": "localhost:1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}
OF_KUBERNETES = {
    "TPU_PROCESS_ADDRESSES": "a:1,b:1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    "TPU_HOST_BOUNDS": "1,2,1",
}


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Four chips. Opening a backend gives the variables that libtpu would have read."""

    def hold(process, path):
        (tmp_path / f"{process}/fd").mkdir(parents=True)
        (tmp_path / f"{process}/fd/7").symlink_to(path)

    def local_devices(backend):
        return [{name: value for name, value in os.environ.items() if name.startswith("TPU_")}]

    def give(*names):
        folder = tmp_path / f"dev-{len(names)}"
        (folder / "vfio").mkdir(parents=True, exist_ok=True)
        for name in names:
            (folder / name).touch()
        monkeypatch.setattr(chips, "DEVICE_FILES", folder)

    settings = {}
    give("vfio/0", "vfio/1", "vfio/2", "vfio/3", "vfio/vfio")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(client.jax_internals, "tpu_chips", lambda: (4, None))
    monkeypatch.setattr(chips, "PROCESSES", tmp_path)
    monkeypatch.setattr(targets, "has_libtpu", lambda: True)
    monkeypatch.setattr(client.jax_internals, "has_started", lambda: False)
    monkeypatch.setattr(client.jax, "local_devices", local_devices)
    monkeypatch.setattr(client.jax.config, "update", settings.__setitem__)
    return SimpleNamespace(hold=hold, give=give, settings=settings)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"TPU_VISIBLE_CHIPS": "1", **ONE_CHIP}),
        ({"LOCAL_RANK": "-1"}, {"TPU_VISIBLE_CHIPS": "1", **ONE_CHIP}),
        ({"LOCAL_RANK": "3"}, {"TPU_VISIBLE_CHIPS": "3", **ONE_CHIP}),
        ({"LOCAL_RANK": "3", "TPU_VISIBLE_CHIPS": "0,1"}, {"TPU_VISIBLE_CHIPS": "0,1"}),
        ({"LOCAL_RANK": "2", **OF_A_SLICE}, {"TPU_VISIBLE_CHIPS": "2", **OF_A_SLICE}),
        (OF_KUBERNETES, {"TPU_VISIBLE_CHIPS": "1", **ONE_CHIP}),
    ],
)
def test_a_process_takes_one_chip_and_its_children_may_take_others(host, variables, expected):
    host.hold(41, "/dev/vfio/0")
    host.hold(42, "/dev/vfio/vfio")
    os.environ.update(variables)
    assert client._discover() == (client.TPU, expected)
    assert os.environ.items() >= variables.items()
    assert {name for name in os.environ if "TPU" in name} <= variables.keys()


def test_a_chip_in_use_or_missing_is_named(host):
    host.hold(41, "/dev/accel2")
    os.environ["LOCAL_RANK"] = "2"
    with pytest.raises(deferfuse.DeviceUnavailableError, match="Process 41 holds chip 2"):
        client._discover()
    os.environ["LOCAL_RANK"] = "4"
    with pytest.raises(deferfuse.ConfigurationError, match=r"LOCAL_RANK=4.* has 4 TPU chips"):
        client._discover()
    del os.environ["LOCAL_RANK"]
    for chip in (0, 1, 3):
        host.hold(50 + chip, f"/dev/accel{chip}")
    with pytest.raises(deferfuse.DeviceUnavailableError, match="Every TPU chip is in use"):
        client._discover()


def test_libtpus_own_refusal_is_passed_on_and_the_cpu_is_never_used_instead(host, monkeypatch):
    def busy(backend):
        raise RuntimeError("open(/dev/vfio/0): Device or resource busy")

    monkeypatch.setattr(client.jax, "local_devices", busy)
    with pytest.raises(deferfuse.DeviceUnavailableError, match=r"busy\n.*no other process"):
        client._discover()


def test_choosing_the_cpu_leaves_the_chips_alone(host):
    os.environ["DEFERFUSE_PLATFORM"] = "cpu"
    assert client._discover() == (client.CPU, {})
    assert host.settings == {"jax_platforms": "cpu"}


def test_a_container_has_only_the_chips_whose_files_it_was_given(host):
    host.give("vfio/9", "vfio/10", "vfio/vfio")
    host.hold(41, "/dev/vfio/9")
    assert client._discover()[1]["TPU_VISIBLE_CHIPS"] == "1"
    os.environ["LOCAL_RANK"] = "2"
    with pytest.raises(deferfuse.ConfigurationError, match="has 2 TPU chips"):
        client._discover()


def test_a_rank_whose_own_jax_code_has_taken_every_chip_is_told_so(host, monkeypatch):
    monkeypatch.setattr(client.jax_internals, "has_started", lambda: True)
    monkeypatch.setattr(client.jax, "local_devices", lambda backend: [*"abcd"])
    assert client._discover() == (client.TPU, "a")
    os.environ.update(WORLD_SIZE="4", LOCAL_RANK="0")
    with pytest.raises(deferfuse.DeviceUnavailableError, match="JAX was used before"):
        client._discover()


def test_each_chip_of_each_slice_has_keys_of_its_own(monkeypatch):
    def described(rows, columns):
        members = []
        owner = SimpleNamespace(devices=lambda: members, platform_version="1")
        for number in range(rows * columns):
            place = {"id": number, "coords": [*divmod(number, columns), 0]}
            members.append(SimpleNamespace(client=owner, device_kind="TPU v6 lite", **place))
        for chip in members:
            monkeypatch.setattr(client, "_opened", lambda chip=chip: (client.TPU, chip))
            yield repr(client.describe_target())

    keys = [key for shape in ((1, 1), (2, 2), (1, 4)) for key in described(*shape)]
    assert len(set(keys)) == len(keys) == 9


@pytest.mark.parametrize(
    ("given", "expected"),
    [("", "{}=false"), (" --other=1 {}=true", "--other=1 {}=false"), ("{}=1", "{}=1")],
)
def test_the_launch_barrier_that_jax_turns_on_is_turned_off(host, monkeypatch, given, expected):
    flag = "--xla_tpu_use_enhanced_launch_barrier"
    os.environ["LIBTPU_INIT_ARGS"] = given.format(flag)
    monkeypatch.setattr(client.jax, "local_devices", lambda backend: [dict(os.environ)])
    assert client._discover()[1]["LIBTPU_INIT_ARGS"] == expected.format(flag)
    assert os.environ["LIBTPU_INIT_ARGS"] == given.format(flag)
