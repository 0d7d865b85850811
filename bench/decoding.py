"""How much of a decoding step of vLLM's the device is busy for, with Llama-3-8B's sizes.

Without a GPU it runs on the simulated device. Run it in vLLM's environment.
"""

import argparse
import os
import time

import torch

from bench import report, servers
from bench.contenders import SIMULATED, kernels_of_xla
from bench.targets import Verdict

_PROMPT, _SETTLING = 256, 20
_TOKEN_BYTES_A_LAYER = 2 * 8 * 128 * 2
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "penalties": {"temperature": 0.8, "frequency_penalty": 0.5, "logit_bias": {7: 1.0}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else SIMULATED
    parser.add_argument("--platform", choices=("cuda", SIMULATED), default=default)
    for name, usual in {"layers": 32, "sequences": 32, "steps": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=usual)
    options = parser.parse_args()
    is_simulated, count = options.platform == SIMULATED, options.sequences
    os.environ.update(servers.QUIET, DEFERFUSE_PLATFORM="cpu" if is_simulated else "cuda")
    import deferfuse
    from bench import simulation
    from examples.serve_llama import engine_for

    if is_simulated:
        simulation.start()
    # The simulated device is busy for as long as the whole cache takes, so none is to spare.
    length = _PROMPT + 2 * (_SETTLING + options.steps) + _PROMPT
    engine = engine_for(
        *("8b", options.layers, False),
        max_num_batched_tokens=count,
        max_num_seqs=count,
        max_model_len=length,
        kv_cache_memory_bytes=count * length * options.layers * _TOKEN_BYTES_A_LAYER,
    ).llm_engine
    from vllm import SamplingParams

    def run(steps: int = options.steps) -> None:
        for _ in range(steps):
            engine.step()

    print(report.heading(("Sampling", "Step ms", "Kernels ms", "Tokens a second")))
    verdicts, prompt = [], {"prompt_token_ids": list(range(_PROMPT))}
    for name, settings in SAMPLINGS.items():
        params = SamplingParams(max_tokens=length - _PROMPT, ignore_eos=True, **settings)
        names = [engine.add_request(f"{name} {at}", prompt, params) for at in range(count)]
        while len(engine.step()) < count:
            pass
        run(_SETTLING)
        deferfuse.reset_stats()
        start = time.perf_counter()
        run()
        wall = (time.perf_counter() - start) / options.steps
        kernels = (simulation.kernel_seconds if is_simulated else kernels_of_xla)(
            run
        ) / options.steps
        assert len(engine.step()) == count and not deferfuse.stats().compiles
        engine.abort_request(names, internal=True)
        print(
            report.row([name, f"{1e3 * wall:.2f}", f"{1e3 * kernels:.2f}", f"{count / wall:.0f}"])
        )
        verdicts.append(
            Verdict(f"The device's share of a step, {name}", kernels / wall, at_least=0.9)
        )
    print("\n" + report.verdict_table(verdicts))


if __name__ == "__main__":
    main()
