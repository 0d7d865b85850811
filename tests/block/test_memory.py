"""However a block's memory is reached, it holds the right values or says why it cannot."""

import ctypes
import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import deferfuse
from deferfuse.backends.pjrt import buffers, client
from tests.block.support import assert_same_in_a_block
from tests.support import run_python


def by_address(x):
    return list((ctypes.c_float * x.numel()).from_address(x.data_ptr()))


def legacy_saved(x):
    torch.save(x, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    return torch.load(io.BytesIO(stream.getvalue()))


def on_another_thread(function):
    def run(*arguments):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()

    return run


def without_python_dispatch(x):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return x.cumsum(0).tolist()


def as_a_generator_state(x):
    state = torch.Generator().manual_seed(3).get_state() + (x.sum() * 0).byte()
    return torch.rand(2, generator=torch.Generator().set_state(state))


def as_ctc_lengths(x):
    scores, lengths = torch.ones(8, 4, 3).log_softmax(-1), (x + 1).int()
    return nn.functional.ctc_loss(scores, torch.ones(4, 1).long(), lengths, lengths * 0 + 1)


READERS = [
    by_address,
    legacy_saved,
    without_python_dispatch,
    as_a_generator_state,
    as_ctc_lengths,
    lambda x: nn.functional.max_pool1d(x[None], 2),
    lambda x: torch.quasirandom.SobolEngine(4, scramble=True, seed=1).fast_forward(2).draw(3) * x,
    lambda x: torch.Tensor([x.sum(), x.mean()]),
    lambda x: torch.LongTensor([x.sum().long()]),
    lambda x: from_dlpack(to_dlpack(x + 1)).clone(),
    lambda x: x.apply_(lambda each: each * 2),
    lambda x: torch.zeros(4).map_(x, lambda own, other: own + other),
    lambda x: x.share_memory_().add_(1),
    lambda x: x.is_pinned(),
    lambda x: x.resize_(6)[:4],
    lambda x: torch.empty(0).set_(x).mul(2),
    lambda x: torch._lazy_clone(x).add_(x),
    lambda x: torch.sparse_coo_tensor(torch.arange(4)[None], x).mul(2).to_dense(),
    on_another_thread(torch.Tensor.tolist),
    on_another_thread(lambda x: (x[1:] * 3).numpy().tolist()),
    on_another_thread(lambda x: x.mul_(3)),
    on_another_thread(deferfuse.defer_and_fuse()(lambda x: x.mul_(3) + 1)),
]


@pytest.mark.parametrize("read", READERS)
def test_a_reader_finds_the_value_of_a_result_and_of_an_update(read):
    def program():
        updated = torch.tensor([0.0, 1, 2, 3]).mul_(2).add_(1)
        return read(torch.tensor([0.0, 1, 2, 3]) * 2 + 1), read(updated), updated[:4] * 1

    assert_same_in_a_block(program)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.normal_(),
        lambda x: x.numpy().fill(9),
        lambda x: np.from_dlpack(x).fill(9),
        lambda x: ctypes.memset(x.data_ptr(), 0, 8),
        lambda x: x.untyped_storage().fill_(0),
        lambda x: x.resize_(4096),
        on_another_thread(lambda x: x[1:].zero_()),
        on_another_thread(deferfuse.defer_and_fuse()(lambda x: x.zero_())),
    ],
)
def test_a_pending_op_sees_its_input_as_it_was_at_the_call(write):
    def program():
        x = torch.tensor([1.0, 2, 3])
        before = x * 2
        write(x)
        return before, x[:3] * 2

    assert_same_in_a_block(program)


@pytest.mark.parametrize(
    "use",
    [
        lambda storage: torch.empty(0).set_(storage) * 1,
        lambda storage: storage.clone().tolist(),
        lambda storage: storage.fill_(1).nbytes(),
        lambda storage: (storage.is_shared(), storage.filename is None),
    ],
)
def test_a_storage_from_before_a_write_is_in_step(use):
    def program():
        storage = (x := torch.ones(4)).untyped_storage()
        x.mul_(3)
        return use(storage), x * 1

    assert_same_in_a_block(program)


def test_a_forked_child_defers_if_its_parent_never_did():
    run_python("""
        import os, torch, deferfuse
        if os.fork() == 0:
            with deferfuse.defer_and_fuse():
                values = (torch.arange(3.0) * 2).tolist()
            os._exit((values, deferfuse.stats().launches) != ([0, 2, 4], 1))
        assert os.wait()[1] == 0
    """)


def test_native_code_that_no_hook_precedes_gets_an_error():
    x = torch.ones(4)
    storage = x.untyped_storage()
    with deferfuse.defer_and_fuse():
        x.mul_(3)
        with pytest.raises(RuntimeError, match=r"pending result of deferfuse\.defer_and_fuse"):
            storage[4:]
    assert x.tolist() == [3] * 4


ALIASES = {
    "from_numpy": lambda: (torch.from_numpy(array := np.ones(4, "f")), array),
    "frombuffer": lambda: (torch.frombuffer(array := np.ones(4, "f"), dtype=torch.float32), array),
    "numpy": lambda: (x := torch.ones(4), x.numpy()),
    "numpy of a loaded tensor": lambda: (x := legacy_saved(torch.ones(4)), x.numpy()),
    "to NumPy by DLPack": lambda: (x := torch.ones(4), np.from_dlpack(x)),
    "to torch by DLPack": lambda: (x := torch.ones(4), from_dlpack(to_dlpack(x))),
    "from torch by DLPack": lambda: (from_dlpack(x := torch.ones(4)), x),
}


@pytest.mark.parametrize("is_made_before", [True, False])
@pytest.mark.parametrize("kind", ALIASES)
def test_an_alias_stays_in_step(kind, is_made_before):
    made = [ALIASES[kind]() for _ in range(2 * is_made_before)]

    def program():
        tensor, alias = made.pop() if made else ALIASES[kind]()
        total, seen = torch.zeros(4), []
        for step in range(3):
            alias[:] = step
            total += tensor * 2
            tensor.add_(total)
            seen.append(alias.tolist())
            torch.mul(total, 3, out=tensor)
            seen.append(alias.tolist())
        return total, seen

    assert_same_in_a_block(program)


def test_the_values_of_a_sparse_tensor_stay_in_step():
    def program():
        sparse = torch.sparse_coo_tensor(torch.arange(3)[None], torch.ones(3) * 2).coalesce()
        sparse.values().mul_(torch.arange(3.0) + 1)
        before = sparse.values() * 2
        sparse.mul_(10)
        return before, sparse.to_dense()

    assert_same_in_a_block(program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
def test_those_of_a_compressed_tensor_do_too(layout):
    blocks = (2, 2) if layout == torch.sparse_bsr else None
    matrix = torch.eye(4).to_sparse(layout=layout, blocksize=blocks)

    def program():
        (copy := matrix.clone()).values().mul_(3)
        return copy @ (torch.ones(4, 4) * 2)

    assert_same_in_a_block(program)


def test_a_large_shared_array_is_not_copied_for_each_op():
    table = torch.from_numpy(np.arange(2**22, dtype="f").reshape(-1, 4))
    with mock.patch.object(buffers, "borrow", wraps=buffers.borrow) as borrow:
        assert_same_in_a_block(lambda: table[torch.arange(5) * 2] * 2 + table[7:12])
    assert max(call.args[1].nbytes for call in borrow.call_args_list) < 1024


@pytest.mark.parametrize("loader", ["safetensors", "mmap"])
def test_weights_mapped_from_a_file_train_in_one_launch_a_step(tmp_path, loader):
    path = tmp_path / "weights"
    weights = nn.Linear(8, 8).state_dict()
    (save_file if loader == "safetensors" else torch.save)(weights, path)

    def program():
        model = nn.Linear(8, 8)
        loaded = load_file(path) if loader == "safetensors" else torch.load(path, mmap=True)
        model.load_state_dict(loaded, assign=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            model(torch.ones(2, 8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same_in_a_block(program)
    assert deferfuse.stats().materializations == {"optimizer step": 3}


def test_two_slices_of_one_mapped_file_see_each_others_writes(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(64))

    def program():
        whole = torch.UntypedStorage.from_file(str(tmp_path / "zeros"), False, 64)
        first, second = (torch.empty(0).set_(whole[at : at + 32]) for at in (0, 16))
        before = second + 1
        first.add_(torch.arange(8.0))
        second.mul_(2).add_(before)
        return before, first + second

    assert_same_in_a_block(program)


def test_the_cpu_platform_copies_neither_an_input_nor_a_result():
    if not client.backend().is_host:
        pytest.skip("an accelerator has memory of its own")
    x, reads, download = torch.randn(2**16), [], buffers.download
    with (
        mock.patch.object(buffers, "upload", wraps=buffers.upload) as upload,
        mock.patch.object(buffers, "download", lambda it: reads.append(download(it)) or reads[-1]),
        deferfuse.defer_and_fuse(),
    ):
        y, same = x.sin() * x, x.clone()
    assert not upload.called
    assert {y.data_ptr(), same.data_ptr()} == {each.ctypes.data for each in reads}
    same.zero_()
    torch.testing.assert_close(y.resize_(2**17)[: 2**16], x.sin() * x)


def test_memory_at_an_address_that_was_lent_before_is_read_anew():
    x, address = torch.zeros(64), None
    for step in range(4):
        address = address or x.data_ptr()
        x.fill_(step)
        with deferfuse.defer_and_fuse():
            doubled = x * 2
            x.add_(1)
        assert (doubled[0], x[0], x.data_ptr()) == (2 * step, step + 1, address)


def test_a_long_block_lets_go_of_what_has_died():
    def used():
        gc.collect()
        return torch.accelerator.memory_allocated()

    total = torch.zeros(256)
    with deferfuse.defer_and_fuse():
        for step in range(40):
            batch = torch.randn(256)
            batch.untyped_storage()
            total.add_(batch.sin()).sum().item()
            if step == 10:
                early = used()
        assert used() == early


def test_threads_in_their_own_blocks_share_a_model_and_its_executable():
    model, inputs = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(4, 20, 3, 4)
    together = threading.Barrier(4)

    @torch.no_grad()
    def serve(batches):
        results = []
        for batch in batches:
            with deferfuse.defer_and_fuse():
                hidden = model(batch.clone())
                together.wait(60)
                results.append(model(hidden))
        return torch.stack(results)

    with ThreadPoolExecutor(4) as threads:
        results = torch.stack(list(threads.map(serve, inputs)))
    torch.testing.assert_close(results, model(model(inputs)).detach())
    assert deferfuse.stats().launches == 80 and deferfuse.stats().compiles <= 2


def test_workers_and_queues_get_the_values():
    code = """
        import torch, torch.multiprocessing, deferfuse
        from torch.utils.data import DataLoader

        @deferfuse.defer_and_fuse()
        def collate(rows):
            return torch.stack(rows) * 1

        data, queue = torch.arange(16.0).view(8, 2), torch.multiprocessing.Queue()
        with deferfuse.defer_and_fuse():
            for source, join in ((data, None), (data * 1, None), (data.add_(0), collate)):
                loader = DataLoader(source, 4, num_workers=1, timeout=60, collate_fn=join)
                print([batch.mul(1).sum().item() for batch in loader])
            queue.put(data[0] * 3)
            print(queue.get().tolist())
    """
    assert run_python(code).output.splitlines() == ["[28.0, 92.0]"] * 3 + ["[0.0, 3.0]"]


def test_an_address_stays_in_step():
    def program():
        first, second = torch.ones(6) * 2, torch.ones(6) * 2
        address, seen = first.data_ptr(), (ctypes.c_float * 6).from_address(second.data_ptr())
        earlier = first + 1
        ctypes.memset(address, 0, first.nbytes)
        second.add_(1)
        return list(seen), earlier, first + 1

    assert_same_in_a_block(program)
