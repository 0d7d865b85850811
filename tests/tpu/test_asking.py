"""Where the CPU would supply the device, it is nobody's default until the program asks for it."""

import os
import textwrap

import pytest
import torch
from torch import nn

from deferfuse.frontends.device import request
from tests.support import assert_matches_cpu, run_python

pytestmark = pytest.mark.skipif(request._has_chip(), reason="here the device is the default")


def unasked(code, *arguments):
    cleared = {name: "" for name in os.environ if name.startswith(("TORCH_TPU_", "DEFERFUSE_"))}
    return run_python(code, *arguments, **cleared)


def test_pytorch_is_as_if_deferfuse_were_not_installed():
    code = """
        import os, sys, torch
        import torch.distributed as dist

        def train():
            model = torch.nn.DataParallel(torch.nn.Linear(3, 3))
            model(torch.ones(4, 3)).sum().backward()
            assert model.module.weight.grad.is_cpu

        assert torch.accelerator.current_accelerator(check_available=True) is None
        assert torch.get_device_module() is torch.cpu
        train()
        if not os.fork():
            train()
            os._exit(0)
        assert os.wait()[1] == 0
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        assert "tpu" not in dist.get_backend_config()
        dist.destroy_process_group()
        assert not torch.accelerator.is_available() and "jax" not in sys.modules

        # Autograd made its threads before there was a device.
        x = torch.ones(2, device="tpu", requires_grad=True)
        (x * 3).sum().backward()
        print(x.grad.tolist(), torch.accelerator.current_accelerator())
    """
    assert unasked(code).output == "[3.0, 3.0] tpu\n"


def test_each_way_of_asking_makes_it_the_default(tmp_path):
    code = """
        import os, sys, torch
        import torch.distributed as dist
        torch.save(torch.ones(1), sys.argv[1])
        alone = dict(store=dist.HashStore(), rank=0, world_size=1)
        for way in sys.argv[2:]:
            assert not torch.accelerator.is_available()
            if not os.fork():
                exec(way)
                print(torch.accelerator.current_accelerator(check_available=True), flush=True)
                os._exit(0)
            os.wait()
    """
    ways = [
        "import deferfuse",
        "from deferfuse import stats",
        "torch.tpu.is_available()",
        "torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE",
        "os.environ['TORCH_TPU_DEFER_AND_FUSE'] = '1'",
        "torch.load(sys.argv[1], map_location='tpu')",
        "dist.init_process_group('tpu_dist', **alone)",
    ]
    assert unasked(code, tmp_path / "saved", *ways).output.split() == ["tpu"] * len(ways)


@pytest.mark.smoke
def test_libraries_choose_it_only_once_asked_and_say_how_to_fuse(tmp_path):
    code = """
        import os, sys, accelerate, lightning, torch, transformers

        def choose():
            return (
                transformers.TrainingArguments(sys.argv[1]).device.type,
                accelerate.Accelerator().device.type,
                lightning.Fabric().device.type,
            )

        if not os.fork():
            print(*choose(), "jax" in sys.modules, flush=True)
            os._exit(0)
        os.wait()
        import deferfuse
        print(*choose())
        accelerate.Accelerator().prepare(torch.nn.Linear(2, 2))
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(code))
    process = unasked(f"import runpy; runpy.run_path({str(script)!r})", tmp_path)
    assert process.output.splitlines() == ["cpu cpu cpu False", "tpu tpu tpu"]
    assert process.errors.count("TORCH_TPU_DEFER_AND_FUSE=1") == 1


def test_data_parallel_works_on_the_one_device(fused):
    def program(device):
        model, inputs = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
        result = (nn.DataParallel(model.to(device)) if device == "tpu" else model)(inputs)
        result.square().sum().backward()
        assert result.device.type == device and inputs.grad.is_cpu
        return result, inputs.grad, model.weight.grad

    assert_matches_cpu(program)
