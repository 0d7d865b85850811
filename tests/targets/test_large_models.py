"""`deferfuse check --shapes-only` and `--chips`. Each holds for a process, so each gets its own."""

import json
import math
import struct
import subprocess
import sys
import textwrap

import pytest

from deferfuse.backends.offline import targets
from tests.distributed import ranks
from tests.support import ROOT

GIB = 2**30
TARGET = "h100" if targets.has_gpu_compiler() else "v6e"
EXAMPLES = ROOT / "examples/distributed"
CHECK = ["-m", "deferfuse", "check", "--target", TARGET, "--json"]

pytestmark = pytest.mark.skipif(
    not (targets.has_gpu_compiler() or targets.has_libtpu()), reason="no target's compiler is here"
)

TRAINING = """
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    with torch.device("tpu"):
        layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        model = torch.nn.Sequential(next(layers), torch.nn.GELU(), next(layers))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        labels = torch.randint(WIDTH, (64,)).to("tpu")
        logits = model(torch.randn(64, WIDTH).to("tpu"))
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())
"""
# Not `ru_maxrss`, which starts at the size of the process that forked this one.
STAYS_SMALL = """
    from bench.worker import resident_bytes
    assert resident_bytes("VmHWM") < 2 * 2**30
    assert deferfuse.stats().compiles == 0
"""
AS_A_RANK = """
import os, sys, torch.distributed as dist
from functools import partial
from deferfuse.cli import main

place = {"rank": int(os.environ["RANK"]), "world_size": 2, "init_method": os.environ["TEST_STORE"]}
dist.init_process_group = partial(dist.init_process_group, **place)
sys.exit(main(sys.argv[1:]))
"""


def check(*arguments):
    command = [sys.executable, *CHECK, *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=ROOT)
    assert ended.stdout, ended.stderr
    found = json.loads(ended.stdout)
    assert found["script_status"] == 0, ended.stderr
    assert ended.returncode == (not found["ok"])
    return found | {"errors": ended.stderr}


@pytest.fixture
def write(script):
    return lambda *parts: script(*(textwrap.dedent(each).strip() for each in parts))


@pytest.mark.smoke
def test_shapes_alone_give_what_a_real_run_gives(write):
    path = write("WIDTH = 256", TRAINING)
    real, hollow = check(path), check("--shapes-only", path)
    assert real["ok"] and hollow["ok"] and not real["stand_ins"]
    assert hollow["peak_hbm_bytes"] == pytest.approx(real["peak_hbm_bytes"], rel=0.02)
    assert hollow["step"] == pytest.approx(real["step"], rel=0.02)
    weights = 2 * 256 * 256 * 4
    for found in (real, hollow):
        memory, step = found["memory"], found["step"]
        assert (memory["weights"], memory["optimizer_state"]) == (weights, 2 * weights)
        assert memory["activations"] > 64 * 256 * 4 and memory["temporaries"] > 0
        assert sum(memory.values()) == found["peak_hbm_bytes"]
        # Five products: the first layer's input needs no gradient.
        assert step["flops"] == pytest.approx(5 * 2 * 64 * 256 * 256, rel=0.15)
        assert step["launches"] == 1 and step["least_seconds"] > 0 and not step["is_whole_script"]
        assert "Compiling graph 1 of" in found["errors"]


def test_a_model_larger_than_this_machine_is_refused_with_its_cause(write):
    found = check("--shapes-only", write("WIDTH = 2**16", TRAINING, STAYS_SMALL))
    assert not found["ok"] and found["memory"]["weights"] == 32 * GIB
    assert "optimizer state, with 64.00 GiB" in found["dominates"]
    assert found["dominates"] in found["errors"]


def test_stand_ins_are_named_and_safetensors_are_not_read(write, tmp_path):
    shape = [2**15, 2**16]
    size = 4 * math.prod(shape)
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", 128) + header.ljust(128).encode())
        file.truncate(8 + 128 + size)
    code = f"""
        from safetensors.torch import load_file
        weight = load_file({file.name!r}, device="tpu")["w"]
        narrow = load_file({file.name!r})["w"].to("tpu", torch.bfloat16)
        loss = weight.mean()
        print(f"{{loss.item():.3f}}")
        average = 0.5 * loss.item() + 1
        if average < 0: raise ValueError
        assert torch.isfinite(loss) and not loss.isnan().any()
        assert len(weight[0][weight[0] > 0]) == 2**16
        assert torch.tensor([3, 4]).to("tpu").tolist() == [3, 4]
        found, scale = torch.zeros((), device="tpu"), torch.ones((), device="tpu")
        torch._amp_foreach_non_finite_check_and_unscale_([weight[0].clone()], found, scale)
        assert not found.item()
    """
    found = check("--shapes-only", write(code, STAYS_SMALL, "while loss.item() > 0: pass"))
    assert found["peak_hbm_bytes"] >= 1.5 * size
    uses = {each["line"].removeprefix("train.py:"): each["use"] for each in found["stand_ins"]}
    branches = dict.fromkeys(["8", "9", "14", "18"], "branch")
    assert uses == {"6": "value", "7": "value", "10": "size", **branches}
    assert found["stopped_at"] == "train.py:18" and "later graphs" in found["problems"][0]


@pytest.mark.smoke
@pytest.mark.parametrize("options", [[], ["--shapes-only"]])
def test_one_process_stands_for_a_job(write, options):
    code = """
        import os, sys, torch.distributed as dist
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
        dist.init_process_group("tpu_dist")
        assert (dist.get_rank(), dist.get_world_size(), os.environ["LOCAL_RANK"]) == (0, 4, "0")
        dist.all_gather_object(names := [None] * 4, "name", dist.new_group(backend="gloo"))
        assert names == ["name"] * 4
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2).to("tpu"))
        for _ in range(3):
            model(torch.ones(4, 8).to("tpu")).sum().backward()
        dist.broadcast(gradient := model.module.bias.grad, 1)
        dist.all_reduce(gradient, group=dist.new_group([0, 2]))
        dist.send(gradient, 3)
        dist.barrier()
        print("gradient", gradient.tolist(), file=sys.stderr)
        dist.destroy_process_group()
    """
    found = check("--chips", 4, *options, write(code))
    assert found["ok"] and found["chips"] == 4
    assert {"all_reduce", "broadcast", "transfer"} <= {each["last_op"] for each in found["graphs"]}
    assert options or "gradient [24.0, 24.0]" in found["errors"]


@pytest.mark.smoke
def test_two_imagined_ranks_give_what_two_real_ones_give():
    script = EXAMPLES / "train_fsdp.py", "--layers", 1, "--steps", 2
    first, _ = ranks.spawn(2, "-c", AS_A_RANK, *CHECK[2:], *script)
    assert first.code == 0, first.output
    real = json.loads(first.output[first.output.index('{\n "target"') :])
    imagined = check("--chips", 2, "--shapes-only", *script)
    assert imagined["peak_hbm_bytes"] == pytest.approx(real["peak_hbm_bytes"], rel=0.05)
    assert imagined["step"] == pytest.approx(real["step"], rel=0.05)
    assert [each["key"] for each in imagined["graphs"]] == [each["key"] for each in real["graphs"]]


@pytest.mark.long
@pytest.mark.parametrize("arguments", ["--lora", "", "--tensor-parallel 2"])
def test_the_llama_example_at_a_tiny_size(arguments):
    script = EXAMPLES / "train_llama.py", "--size", "tiny", "--length", 128, *arguments.split()
    found = check("--shapes-only", "--chips", 1 if "lora" in arguments else 8, *script)
    assert found["ok"] and not found["fallbacks"]
