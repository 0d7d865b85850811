"""For each of PyTorch's samples: a replay must record what autograd's engine does.

Nothing is computed. An op's samples differ in little, so a key that lacks something shows here.
"""

import argparse
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import deferfuse
from deferfuse.backends import hollow
from deferfuse.frontends.device.tape import tape
from tests.support import without_guesses_or_replays


def _recorded(op, sample):
    def leaf(tensor):
        return tensor.detach().to("tpu").requires_grad_(tensor.requires_grad)

    first, arguments, keywords = given = tree_map_only(
        torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs)
    )
    torch.manual_seed(0)
    results = tree_leaves(op(first, *arguments, **keywords))
    loss = sum(each.abs().sum() for each in results if getattr(each, "requires_grad", False))
    torch.tpu.synchronize()
    loss.backward()
    found = [each.grad for each in tree_leaves(given) if getattr(each, "grad", None) is not None]
    layouts = [(each.shape, each.stride(), each.storage_offset()) for each in found]
    return tape.peek([]), tape.numbers, layouts


def _differs(op, sample):
    try:
        with without_guesses_or_replays():
            expected = _recorded(op, sample)
    except Exception:
        return False  # other sweeps are for what the device lacks
    return any(_recorded(op, sample) != expected for _ in range(4))


def main():
    parser = argparse.ArgumentParser("python -m tests.opinfo.replays", description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=12)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hollow.on_read = lambda dtype: None
    torch.tpu.eager_mode, failed = torch.tpu.EagerMode.DEFER_AND_FUSE, []
    for op in op_db:
        is_chosen = op.name in options.names or not options.names
        if is_chosen and op.supports_autograd and torch.float32 in op.dtypes:
            samples = op.sample_inputs("cpu", torch.float32, requires_grad=True)
            with deferfuse.exact_shapes():
                if any(_differs(op, each) for each in itertools.islice(samples, options.samples)):
                    failed.append(op.full_name)
    print(f"{deferfuse.stats().replays} replays. Other ops were recorded for: {failed or 'none'}")
    sys.exit(bool(failed) or not deferfuse.stats().replays)


if __name__ == "__main__":
    main()
