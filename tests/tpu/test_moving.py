"""Moving, copying, saving and loading tensors and modules."""

import copy
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import deferfuse
from tests.support import assert_matches_cpu, on_device, run_python


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
    model[1].weight = model[0].weight
    before, values = list(model.parameters()), model[0].weight.detach().clone()
    for device in ("tpu", "cpu"):
        model.to(device)
        assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
        assert model[1].weight is model[0].weight and model[0].weight.device.type == device
        torch.testing.assert_close(model[0].weight.cpu(), values)


def test_neither_side_of_a_copy_shares_memory_with_the_other(mode):
    host = torch.zeros(4096)
    there = host.to("tpu")
    host.fill_(1)
    there.cpu().fill_(2)
    twin = there.clone().add_(3)
    assert (there.sum().item(), twin[0].item()) == (0, 3)
    assert host.untyped_storage().resizable()


def test_copies_convert_broadcast_and_keep_strides(mode):
    def program(device):
        target = torch.zeros(4, 6, dtype=torch.int16).to(device)
        target[1::2, :3].copy_(torch.tensor([1.5, -2.5, 300.0]))
        images = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        back = torch.zeros(6, 4).copy_(target.t())
        return (
            target,
            back,
            images.to(device),
            images.to(device).cpu(),
            images.to(device, torch.float64),
        )

    assert_matches_cpu(program)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128]
)
def test_each_dtype_comes_back_bit_for_bit(dtype):
    host = torch.rand(2, 5).mul(3).to(dtype)
    assert torch.equal(host.to("tpu").cpu().view(torch.uint8), host.view(torch.uint8))
    assert host.to("tpu")[1, 2].item() == host[1, 2].item()


def through_a_file(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True, **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        copy.deepcopy,
        lambda value: through_a_file(
            through_a_file(value, map_location="cpu"), map_location=value[0].device
        ),
    ],
)
def test_a_duplicate_keeps_shared_storage_and_leaves_the_original(mode, duplicate):
    def program(device):
        base = torch.randn(3, 4).to(device) * 2
        earlier = base + 1
        whole, column = duplicate([base.add_(5), base[:, 1]])
        column.zero_()
        return base, earlier, whole, whole.device.type == device

    assert_matches_cpu(program)


def test_a_loaded_tensor_is_not_converted_from_bytes_at_each_use(fused):
    loaded = through_a_file(torch.randn(3, 4), map_location="tpu")
    assert "bitcast" not in deferfuse.stablehlo(loaded + 1)


def test_swapping_a_storages_bytes(fused):
    def program(device):
        x = torch.arange(4, dtype=torch.int32).to(device) + 1
        x.untyped_storage().byteswap(torch.int32)
        return x + 0

    assert_matches_cpu(program)


def test_a_lazy_clone_keeps_strides_and_shares_nothing(fused):
    def program(device):
        base = torch.randn(4, 6).to(device) * 2
        clones = [torch._lazy_clone(each) for each in (base, base.t(), base[1:, ::2], base[:0])]
        clones[0].add_(1)
        base.neg_()
        return base, clones

    assert_matches_cpu(program)


def test_a_slice_of_a_storage_shares_its_bytes(fused):
    def program(device):
        base = torch.arange(8.0).to(device) + 1
        storage = base.untyped_storage()
        middle = torch.empty(0, device=device).set_(storage[4:-4][4:20])
        middle.mul_(10)
        storage[24:].fill_(0)
        storage[:4].copy_(storage[8:12].cpu())
        return base, middle, storage[5:11].tolist(), storage[9:3].nbytes()

    assert_matches_cpu(program)
    storage = on_device(4).untyped_storage()
    for part, size in [(storage[1:9], 2), (storage[4:8], 2)]:
        with pytest.raises(RuntimeError, match="does not fit, or is not aligned"):
            torch.empty(0, device="tpu").set_(part, 0, [size])


def test_dlpack(fused):
    x = torch.arange(6.0).reshape(2, 3).to("tpu") + 1
    alias, row = torch.from_dlpack(x.t()), torch.from_dlpack(x[1])
    host = np.from_dlpack(x[:, 1:], device="cpu")
    alias.mul_(2)
    assert alias.device == row.device == x.device
    assert (x.tolist(), row.tolist()) == ([[2, 4, 6], [8, 10, 12]], [4, 5, 6])
    assert host.tolist() == [[2, 3], [5, 6]]
    with pytest.raises(BufferError, match="only as a copy"):
        torch.from_dlpack(x[1], copy=False)
    assert torch.from_dlpack(torch.ones(3)[1:], copy=False).tolist() == [1, 1]


def test_pickle(fused):
    x = on_device(2, 3).t() * 2
    twin = pickle.loads(pickle.dumps(x))
    assert (twin.device, twin.stride(), twin.tolist()) == (x.device, x.stride(), x.tolist())


def test_a_checkpoint_opens_without_deferfuse(fused, tmp_path):
    model = nn.Linear(2, 2).to("tpu")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    code = """
        import sys, torch
        state = torch.load(sys.argv[1], map_location="cpu")
        print(state["weight"].tolist(), "deferfuse" in sys.modules)
    """
    process = run_python(code, tmp_path / "model.pt", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert process.output == f"{model.weight.tolist()} False\n"


def test_safetensors_tells_shared_tensors_from_separate_ones(fused, tmp_path):
    tensors = {"first": on_device(2, 3) + 1, "second": on_device(2, 3) + 1}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "file"), tensors, check_device=False
    )
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file(
            {"whole": tensors["first"], "row": tensors["first"][1]}, tmp_path / "file"
        )


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:This DataLoader will create")
def test_a_data_loader_with_workers_and_pinned_memory(fused):
    data, total = torch.arange(24.0).reshape(12, 2), torch.zeros(2, device="tpu")
    for batch in torch.utils.data.DataLoader(data, 4, num_workers=2, pin_memory=True, timeout=120):
        assert batch.is_pinned() and batch[1:].is_pinned()
        total += batch.to("tpu", non_blocking=True).sum(0)
    assert total.tolist() == data.sum(0).tolist() and not data.is_pinned()
