"""Starts vLLM or SGLang by its usual command, on loopback, for the benchmark and the tests."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODELS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "distilbert/distilgpt2"}
# Nothing may look for a cloud's metadata server, send a report, or reach beyond this machine.
QUIET = {
    **dict.fromkeys(("TPU_SKIP_MDS_QUERY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def folder_of(model: str) -> str:
    """Downloads the model, unless HF_HUB_OFFLINE is set."""
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def command_for(engine: str, model: str, port: int) -> list[str]:
    programs = ROOT / f".venv-{engine}/bin"
    start = {
        "vllm": [programs / "vllm", "serve", model],
        "sglang": [
            programs / "python",
            "-m",
            "sglang.launch_server",
            "--device",
            "tpu",
            "--model-path",
            model,
        ],
    }
    return list(map(str, [*start[engine], "--host", "127.0.0.1", "--port", port]))


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    model: str
    log_path: Path

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait_until_ready(self) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 1800
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), direct.open(f"{self.url}/health", timeout=60):
                return
            time.sleep(0.2)
        raise RuntimeError(f"The server did not start:\n{self.log[-3000:]}")


@contextlib.contextmanager
def started(
    engine: str, model: str, *options: object, prefix: Sequence[str] = (), **variables: str
) -> Iterator[Server]:
    """It may not be ready yet. `prefix` goes before its command."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(
            [*prefix, *command_for(engine, model, port), *map(str, options)],
            env=os.environ | QUIET | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server = Server(process, f"http://127.0.0.1:{port}", model, Path(log.name))
        try:
            yield server
        finally:
            server.signal(signal.SIGCONT)
            server.signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            server.signal(signal.SIGKILL)
            process.wait()
            if sys.exception():
                print(server.log[-40000:], file=sys.stderr)


@contextlib.contextmanager
def serving(engine: str, model: str, *options: object, **variables: str) -> Iterator[Server]:
    with started(engine, model, *options, **variables) as server:
        server.wait_until_ready()
        yield server


if __name__ == "__main__":
    for each in MODELS.values():
        folder_of(each)
