"""What a program does beside the device is left as it was."""

import pytest

from tests.support import run_python


@pytest.mark.smoke
def test_a_program_on_the_cpu_starts_nothing(tmp_path):
    code = """
        import sys, torch
        import torch.distributed.checkpoint as checkpoints

        def use_streams():
            start, end = (torch.Event(enable_timing=True) for _ in range(2))
            start.record(), end.record(), end.synchronize(), torch.accelerator.synchronize()
            assert end.query() and torch.accelerator.current_stream().query()
            assert 0 < start.elapsed_time(end) == -end.elapsed_time(start)
            torch.tpu.synchronize(), torch.accelerator.empty_cache()

        def profile():
            with torch.profiler.profile():
                torch.ones(2).sin()

        def save_and_load():
            checkpoints.save({"x": torch.ones(2)}, checkpoint_id=sys.argv[1])
            checkpoints.load({"x": torch.zeros(2)}, checkpoint_id=sys.argv[1])

        def compile():
            x = torch.ones(2, requires_grad=True)
            torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(x).backward()

        for use in (use_streams, profile, save_and_load, compile):
            use()
            assert "jax" not in sys.modules and not torch.tpu.is_initialized(), use
        draws = [(torch.manual_seed(0), torch.randn(3, device="tpu"))[1] for _ in range(2)]
        assert torch.equal(*draws)
    """
    run_python(code, tmp_path)


@pytest.mark.smoke
def test_the_first_use_draws_nothing_and_forked_children_exit():
    code = """
        import atexit, ctypes, os, random, signal, sys, numpy, torch
        numpy.random.seed(0), random.seed(0)
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
        weight = torch.ones(3).to("tpu").requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.1)
        # As on a GPU: there is a second client, and a library's destructor that a child cannot run.
        from jax._src import xla_bridge
        xla_bridge._backends["second"] = xla_bridge.xla_client.make_cpu_client()
        ctypes.CDLL(None).on_exit(ctypes.CDLL(None).abort, None)
        for status in range(3):
            (weight * weight).sum().backward()
            optimizer.step()
            weight.cpu()
            if not (child := os.fork()):
                signal.alarm(9)  # sooner than autograd gives up on its threads
                atexit.register(print, "exit", end=" ")
                sys.exit(status)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        assert numpy.random.rand() == numpy.random.RandomState(0).rand()
        assert random.random() == random.Random(0).random()
        os._exit(0)
    """
    assert run_python(code).output == "exit 0\nexit 1\nexit 2\n"


def test_other_threads_still_give_their_memory_back():
    code = """
        import threading, torch
        from bench.worker import resident_bytes
        torch.ones(2).to("tpu").sum().item()
        barrier, before = threading.Barrier(8), resident_bytes("VmRSS")

        def work():
            parts = [b"x" * 2**22 for _ in range(14)]
            barrier.wait()
            parts.clear()

        threads = [threading.Thread(target=work) for _ in range(8)]
        for step in (threading.Thread.start, threading.Thread.join):
            for each in threads:
                step(each)
        print((resident_bytes("VmRSS") - before) / (8 * 14 * 2**22))
    """
    assert float(run_python(code).output) < 0.25
