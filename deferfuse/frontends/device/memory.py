"""What the shim calls for the memory functions of `torch.accelerator`. None of them cuts."""

from deferfuse.backends.pjrt import client
from deferfuse.frontends.device.tape import collect
from deferfuse.runtime.runtime import runtime


def statistics() -> list[int]:
    """Now, at the peak, ever taken and ever freed: of values, then of the pool. Then the count."""
    collect()
    *values, count = runtime.memory()
    # On a GPU, XLA takes a pool from the driver and keeps it.
    pool = (client.device().memory_stats() or {}).get("pool_bytes")
    return [*values, *([pool, pool, pool, 0] if pool else values), count]


def reset_peak() -> None:
    collect()
    runtime.memory(reset_peak=True)


def reset_totals() -> None:
    collect()
    runtime.memory(reset_totals=True)


def empty_cache(keeps_guess: bool = False) -> None:
    collect()
    if not keeps_guess:
        runtime.drop_guess()
    client.backend().give_back_memory()


def free_and_total() -> tuple[int, int]:
    empty_cache(keeps_guess=True)
    # A TPU sets memory aside for its programs' temporaries, apart from what is in use.
    reserved = (client.device().memory_stats() or {}).get("bytes_reserved", 0)
    return max(0, client.free_memory() - reserved), client.total_memory()
