"""`deferfuse run`."""

import importlib.util
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from deferfuse.cli import main
from tests.cuda_scripts import idioms
from tests.distributed import ranks

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "deferfuse", "run"]
CHECKS = [name for name in vars(idioms) if name.startswith("check_")]


def run(*words, **options):
    command = [*RUN, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    return run(HERE / "idioms.py", *CHECKS, cwd=tmp_path_factory.mktemp("run"))


@pytest.mark.smoke
@pytest.mark.parametrize("name", CHECKS)
def test_cuda_means_the_device(checked, name):
    assert f"{name} passed" in checked.stdout, checked.stdout + checked.stderr
    assert "FallbackWarning" not in checked.stderr


def test_without_the_command_nothing_is_redirected():
    assert torch.device("cuda").type == "cuda" and not torch.ones(1, device="tpu").is_cuda


def test_the_script_gets_its_arguments_and_signals_and_gives_its_status(tmp_path):
    (script := tmp_path / "my script.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        "print(sys.argv[1:], flush=True); time.sleep(99)"
    )
    words = ["-m", "--help", "--", "a b", "$HOME"]
    with subprocess.Popen([*RUN, script, *words], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == f"{words}\n"
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 7


@pytest.mark.smoke
def test_an_installed_module_counts_as_the_script_and_so_do_its_children(tmp_path):
    (package := tmp_path / "site-packages/trainer").mkdir(parents=True)
    (package / "__init__.py").write_text("import torch; FOUND = torch.cuda.is_available()")
    (package / "__main__.py").write_text(
        "import subprocess, sys, trainer; print(trainer.FOUND, sys.argv[1:], flush=True)\n"
        "subprocess.run([sys.executable, '-c', 'import trainer; print(trainer.FOUND)'])"
    )
    path = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    ended = run("-m", "trainer", "--lr", 1, env={**os.environ, "PYTHONPATH": path})
    assert ended.stdout == "True ['--lr', '1']\nTrue\n", ended.stderr


def test_bad_input(capsys):
    assert main(["run", "absent.py"]) == 1 and "no script at absent.py" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["run", "-m"])
    assert "name a script" in capsys.readouterr().err


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_a_triton_kernel_is_refused_at_its_line(tmp_path):
    (script := tmp_path / "kernel.py").write_text(
        "import torch, triton\n@triton.jit\ndef idle(x): pass\nidle[(1,)](torch.ones(1).cuda())"
    )
    assert "A Triton kernel at kernel.py:4 needs real CUDA" in run(script).stderr


@pytest.mark.smoke
def test_hugging_face_uses_the_device_and_picks_no_kernel(tmp_path):
    code = """
        import torch, transformers
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.ViTModel(transformers.ViTConfig(**sizes))
        for device in (None, 0, -1):
            made = transformers.ImageFeatureExtractionPipeline(model.cpu(), device=device)
            print(made.model.device)
        print(transformers.TrainingArguments("out", tf32=True, fp16=True).device)
        print(transformers.utils.is_torch_cuda_available(), torch.cuda.is_available())
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(code))
    ended = run("train.py", cwd=tmp_path)
    assert ended.stdout.replace(":0", "").split() == [
        "tpu",
        "tpu",
        "cpu",
        "tpu",
        "False",
        "True",
    ], ended.stderr


@pytest.mark.smoke
def test_under_torchrun():
    ended = ranks.torchrun(2, "-m", "deferfuse", "run", HERE / "nccl_ranks.py")
    assert ended.output.count("trained on tpu:0 with 2") == 2, ended.output


@pytest.mark.long
@pytest.mark.skipif(not ranks.can_isolate(), reason="it needs a network namespace")
@pytest.mark.parametrize(
    "launcher", [[], ["torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1"]]
)
def test_in_the_processes_that_it_starts(launcher, tmp_path):
    command = [*ranks.OWN_NETWORK, *RUN, *launcher, HERE / "nccl_ranks.py", tmp_path / "store"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert ended.stdout.count("trained on tpu:0 with 2") == 2, ended.stderr
