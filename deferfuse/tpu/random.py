"""The random state of `torch.tpu`, as `torch.cuda` has it. It lives on the host."""

from collections.abc import Iterable

import torch

from deferfuse.frontends.device import identity
from deferfuse.frontends.device import registration as registration
from deferfuse.tpu.devices import Device, check_device


def _generator() -> torch.Generator:
    generator: torch.Generator = registration.require_shim().default_generator()
    return generator


def manual_seed(seed: int) -> None:
    # torch.manual_seed calls this in every program, with or without a working device.
    if identity.is_registered:
        _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    check_device(device)
    return _generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    check_device(device)
    _generator().set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    seed()
