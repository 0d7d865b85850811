"""What scripts for CUDA do, in one process under `deferfuse run`. Each function is one check."""

import io
import pickle
import sys
import traceback
import zipfile

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def is_ours(*tensors):
    return all(str(each.device) == "tpu:0" for each in tensors)


def check_names_of_the_device():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x = torch.ones(2)
    assert is_ours(x.to(device), x.to("cuda:0"), x.cuda(), x.cuda(0, non_blocking=True), x.to(0))
    assert is_ours(torch.zeros(2, device="cuda"), x.new_ones(1, device=torch.device("cuda", 0)))
    assert is_ours(nn.Linear(2, 2).cuda().bias, nn.Linear(2, 2, device="cuda").bias)
    with torch.device("cuda"), torch.cuda.device(0):
        assert is_ours(torch.eye(2))
    assert x.cuda().is_cuda and not x.is_cuda and torch.cuda.device_count() == 1
    assert device.type == "cuda" and device.type in {"cuda"} and x.device.type != "cuda"
    assert torch.tpu.eager_mode is torch.tpu.EagerMode.DEFER_AND_FUSE
    with pytest.raises(RuntimeError, match="one device"):
        x.cuda(1)


def check_the_old_tensor_types():
    made = torch.cuda.FloatTensor([1, 2]), torch.ones(2).type(torch.cuda.LongTensor)
    assert is_ours(*made, torch.ones(2).type("torch.cuda.HalfTensor"), torch.cuda.IntTensor(2, 3))
    assert isinstance(made[1], torch.cuda.LongTensor) and made[0].tolist() == [1, 2]
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert is_ours(torch.ones(1))
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).is_cpu


def check_mixed_precision():
    x = torch.ones(2, 2).cuda()
    for scope in (torch.autocast("cuda"), torch.cuda.amp.autocast(), torch.autocast(x.device.type)):
        with scope:
            assert (x @ x).dtype == torch.get_autocast_gpu_dtype() == torch.float16
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
            with torch.autocast(device_type="cuda", enabled=False):
                assert (x @ x).dtype == torch.float32
    for scaler in (
        torch.amp.GradScaler(),
        torch.amp.GradScaler("cuda"),
        torch.cuda.amp.GradScaler(),
    ):
        weight = nn.Parameter(x.clone())
        optimizer = torch.optim.AdamW([weight], 0.5, weight_decay=0, fused=True)
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        assert scaler.is_enabled() and weight[0, 0].item() == pytest.approx(0.5)


def check_generators():
    torch.cuda.manual_seed_all(3)
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(3, device="cuda")
    own = torch.Generator(device="cuda").manual_seed(3)
    assert first.tolist() == torch.rand(3, device="cuda").tolist()
    assert first.tolist() == torch.rand(3, device="cuda", generator=own).tolist()


def check_streams_events_and_memory():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(stream := torch.cuda.Stream()), torch.cuda.nvtx.range("copy"):
        x = torch.ones(4).pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    x.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize("cuda")
    assert start.elapsed_time(end) > 0 and torch.cuda.memory.max_memory_allocated("cuda:0") > 0
    assert torch.cuda.get_device_properties(0).major >= 8 and torch.cuda.is_bf16_supported()


def check_checkpoints():
    from safetensors.torch import load_file, save_file

    torch.save(torch.ones(2), plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(on_gpu := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3"))
    places = "cuda", torch.device("cuda:0"), {"cpu": "cuda:0"}, lambda storage, _: storage.cuda()
    for stream, place in [(on_gpu, None), *((plain, each) for each in places)]:
        loaded = torch.load(io.BytesIO(stream.getvalue()), map_location=place)
        assert is_ours(loaded) and loaded.tolist() == [1, 1]
    torch.save({"kind": loaded.device.type}, "settings.pt")
    assert repr(torch.load("settings.pt")) == "{'kind': 'cuda'}"
    save_file({"x": loaded}, "x.safetensors")
    assert is_ours(
        load_file("x.safetensors", device="cuda")["x"], pickle.loads(pickle.dumps(loaded))
    )


def check_compiled_and_scripted_code():
    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            return x.cuda() @ torch.ones(2, 2, device="cuda")

    result = torch.compile(step, mode="reduce-overhead")(torch.ones(2, 2).cuda())
    assert is_ours(result) and result.dtype == torch.bfloat16 and result.sum() == 8
    layer = torch.jit.script(nn.TransformerEncoderLayer(4, 2, 4)).cuda()
    assert is_ours(layer(torch.ones(2, 4).cuda()))


def check_libraries_hear_of_no_cuda():
    probe = "import torch; x = torch.ones(1).cuda(); found = torch.cuda.is_available(), x.is_cuda, "
    probe += "x.device.type == 'cuda', torch.cuda.device_count()"
    exec(compile(probe, "/lib/site-packages/kernels/ops.py", "exec"), names := {})
    assert not any(names["found"])

    @torch.library.custom_op("kernels::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_kernel("cuda")(lambda x: pytest.fail("a CUDA kernel ran"))
    assert double(torch.ones(1).cuda()).item() == 2


def check_a_choice_of_attention_kernel():
    x = torch.ones(1, 2, 4, 8).cuda()
    for backend in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            assert nn.functional.scaled_dot_product_attention(x, x, x).mean().item() == 1


def check_what_needs_real_cuda():
    from torch.utils import cpp_extension

    calls = {
        "already one launch": torch.cuda.CUDAGraph,
        "nvidia-smi": torch.cuda.utilization,
        "Pallas": lambda: cpp_extension.load_inline(
            "add", "", cuda_sources="//", build_directory="."
        ),
    }
    for advice, call in calls.items():
        with pytest.raises(NotImplementedError, match=rf"at idioms\.py:\d+ .*{advice}"):
            call()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        try:
            globals()[name]()
        except BaseException:
            print(name, "failed", traceback.format_exc())
        else:
            print(name, "passed")
