"""What `import torch` and the first use of the device do, each in a new process."""

import pytest

import deferfuse
from deferfuse.backends.pjrt import client
from tests.support import run_python


def test_import_torch_is_enough_and_imports_no_jax():
    code = """
        import sys, torch
        assert torch.accelerator.current_accelerator().type == "tpu"
        weight = torch.ones(1, requires_grad=True)
        torch.manual_seed(1)
        weight.sum().backward()
        torch.optim.Adam([weight]).step()
        assert "jax" not in sys.modules
        x = torch.ones(2, dtype=torch.float64, device="tpu", requires_grad=True)
        (x * 3).sum().backward()
        import jax
        assert not jax.config.jax_enable_x64
        print(x.grad, torch.tpu.eager_mode.name)
    """
    process = run_python(
        code,
        TORCH_TPU_DEFER_AND_FUSE="Yes",
        TORCH_TPU_LAUNCH_BLOCKING=" on ",
        DEFERFUSE_PLATFORM="cpu",
    )
    assert (
        process.output
        == "tensor([3., 3.], device='tpu:0', dtype=torch.float64) DEFER_NEVER_AND_LAUNCH_BLOCKING\n"
    )
    assert process.errors.count("runs on the cpu platform") == 1


def test_autoload_stays_out_beside_another_accelerator_unless_asked():
    code = """
        import os, torch, _deferfuse_autoload
        torch.accelerator.current_accelerator = lambda check_available: torch.device("cuda")
        _deferfuse_autoload.autoload()
        print(hasattr(torch, "tpu"))
        os.environ["DEFERFUSE_PLATFORM"] = "cpu"
        _deferfuse_autoload.autoload()
        print(hasattr(torch, "tpu"))
    """
    assert run_python(
        code, TORCH_DEVICE_BACKEND_AUTOLOAD=0, DEFERFUSE_PLATFORM=""
    ).output.split() == ["False", "True"]


def test_a_bad_variable_spares_import_and_is_named_at_first_use():
    code = """
        import os, torch
        try:
            torch.ones(1, device="tpu")
        except ValueError as error:
            print(error)
        del os.environ["TORCH_TPU_DEFER_AND_FUSE"]
        print(torch.ones(1, device="tpu").item())
    """
    message, value = run_python(code, TORCH_TPU_DEFER_AND_FUSE="sometimes").output.splitlines()
    assert "TORCH_TPU_DEFER_AND_FUSE='sometimes'" in message and value == "1.0"


@pytest.mark.parametrize(
    ("chosen", "chips", "message"),
    [
        ("", 4, "libtpu is not installed"),
        ("tpu", 0, "has no TPU chip"),
        ("cuda", 0, "`cuda` extra"),
    ],
)
def test_a_platform_that_is_not_there_is_an_error(monkeypatch, chosen, chips, message):
    def no_backend(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setenv("DEFERFUSE_PLATFORM", chosen)
    monkeypatch.setattr(client.chips, "count", lambda: chips)
    monkeypatch.setattr(client.targets, "has_libtpu", lambda: False)
    monkeypatch.setattr(client.jax, "local_devices", no_backend)
    with pytest.raises(deferfuse.DeviceUnavailableError, match=message):
        client._discover()


def test_a_forked_child_gets_an_error_and_exit_is_clean_with_work_under_way():
    code = """
        import atexit, os, sys, threading, torch
        x = torch.ones(300, 300, device="tpu")
        x.cpu()
        if os.fork() == 0:
            for use in (lambda: x + 1, x.cpu, lambda: torch.ones(1, device="tpu")):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            del x
            torch.manual_seed(0)
            os._exit(0)
        assert os.wait()[1] == 0
        atexit.register(lambda: print(x.sum().item()))
        weight = torch.nn.Parameter(x.clone())
        optimizer = torch.optim.SGD([weight])
        for _ in range(3):
            (weight @ weight).sum().backward()
            optimizer.step()
        cycle = [weight * 2]
        cycle.append(cycle)
    """
    assert run_python(code, TORCH_TPU_DEFER_AND_FUSE=1).output.split() == ["True"] * 3 + ["90000.0"]


def test_a_factory_that_allocates_nothing_first_may_be_the_first_use():
    code = "import torch; print(torch.tril_indices(2, 2, device='tpu').tolist())"
    assert run_python(code).output == "[[0, 1, 1], [0, 0, 1]]\n"


def test_ctrl_c_during_the_first_use_breaks_nothing():
    code = """
        import signal, sys, pytest, torch, deferfuse

        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "jax._src.core":
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            torch.ones(2).to("tpu")
        with deferfuse.defer_and_fuse():
            print((torch.ones(1).to("tpu") * 2).item(), (torch.ones(1) * 3).item())
    """
    assert run_python(code).output == "2.0 3.0\n"
