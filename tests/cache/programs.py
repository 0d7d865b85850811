"""A script whose graphs the shared tiers should serve."""

import json

from tests.support import finish, start_python

SCRIPT = """
    import json, sys, torch, deferfuse
    from dataclasses import asdict
    from deferfuse.runtime.compiling import building

    if sys.argv[1] == "no lowering":
        del building.lower
    def program(device):
        torch.manual_seed(0)
        table = torch.randn(4, 4).to(device)
        rows = torch.nn.functional.embedding(torch.tensor([1.0, 3]).to(device).long(), table)
        yield (rows @ table).tanh().cpu()
        yield torch.linalg.inv_ex(table + 4 * torch.eye(4).to(device))[0].cpu()
    torch.testing.assert_close(list(program("tpu")), list(program("cpu")))

    # The check of an index that is made from floats is part of the stored executable.
    table = torch.randn(4, 4).to("tpu")
    rows = torch.nn.functional.embedding(torch.tensor([1.0, 4]).to("tpu").long(), table)
    try:
        (rows @ table).tanh().cpu()
    except IndexError:
        print(json.dumps(asdict(deferfuse.stats())))
"""


def start(*, tier2="disabled", tier3="", may_lower=True, **variables):
    return start_python(
        SCRIPT,
        "" if may_lower else "no lowering",
        TORCH_TPU_DEFER_AND_FUSE=1,
        TORCH_TPU_TIER2_COMPILATION_CACHE=tier2,
        TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT=tier3,
        **variables,
    )


def counts(process):
    """Compiles, tier-2 hits and tier-3 hits."""
    stats = json.loads(finish(process).output)
    return stats["compiles"], stats["tier2_hits"], stats["tier3_hits"]
