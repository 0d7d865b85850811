"""Ways to compile a function for the device, and to count what a call of it costs."""

import torch

import deferfuse


def compiled_on(device, function, **settings):
    """The CPU runs the function as it is written, so that it stays the reference."""
    settings = {"backend": "tpu", "fullgraph": True, **settings}
    return function if device == "cpu" else torch.compile(function, **settings)


def cost_of(call):
    """The counts that one more call adds, once its work is done."""
    torch.tpu.synchronize()
    deferfuse.reset_stats()
    results = call()
    torch.tpu.synchronize()
    del results
    return deferfuse.stats()


def assert_is_one_node(call):
    cost = cost_of(call)
    assert (cost.recorded_ops, cost.launches, cost.compiles, cost.fallbacks) == (1, 1, 0, {})
