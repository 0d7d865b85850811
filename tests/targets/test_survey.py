"""What `deferfuse check` gathers before it asks a compiler."""

import torch

from deferfuse.diagnostics.survey import surveying
from tests.support import on_device

GIB = 2**30


def held_beside_an_op():
    with surveying("v6e") as survey:
        on_device(3).sin().cpu()
    return max(each.other_bytes for each in survey.graphs.values())


def test_weights_that_nothing_has_written_count_while_they_live(mode):
    before = held_beside_an_op()
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(40)))
    model.to_empty(device="tpu")
    assert round((held_beside_an_op() - before) / GIB) == 40
    del model
    assert round((held_beside_an_op() - before) / GIB) == 0
