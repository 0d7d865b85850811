"""What scripts for CUDA bring, against native eager: `python -m bench.porting`.

Narrow products, sparse and jagged tensors at two sizes, and the host's time under `deferfuse run`.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from bench import report
from bench.lone_ops import Case, compare
from bench.targets import Verdict

aten = torch.ops.aten


def _widened(left: Tensor, right: Tensor) -> Tensor:
    """The CPU lacks `out_dtype`."""
    return left.float() @ right.float() if left.is_cpu else torch.mm(left, right, torch.float32)


def _int4(inputs: Tensor, on_cpu: Tensor, as_cuda: Tensor, scales: Tensor) -> Tensor:
    if inputs.is_cpu:
        return aten._weight_int4pack_mm_for_cpu(inputs, on_cpu, 64, scales)
    return aten._weight_int4pack_mm(inputs, as_cuda, 64, scales)


def _products(rows: int, side: int) -> dict[str, Case]:
    inputs, weight = (torch.randn(each, side).div(side**0.25).bfloat16() for each in (rows, side))
    levels, scales = torch.randint(16, (side, side)).int(), torch.rand(side // 64, side, 2) / side
    pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to("tpu", torch.uint8)
    packed = [
        aten._convert_weight_to_int4pack_for_cpu(levels, 1),
        aten._convert_weight_to_int4pack(pairs, 4).cpu(),
    ]
    eight = [each.to(torch.float8_e4m3fn) for each in (inputs, weight.t())]
    return {
        "out_dtype": (_widened, [inputs, weight.t()]),
        "float8": (
            lambda *each: torch._scaled_mm(*each, out_dtype=torch.float32),
            [*eight, torch.rand(rows, 1), torch.rand(1, side)],
        ),
        "int8 weights": (torch._weight_int8pack_mm, [inputs, levels.char(), weight[0] / side]),
        "int4 weights": (_int4, [inputs, *packed, scales.bfloat16()]),
    }


def _layer(values: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    tokens = functional.linear(torch.nested.nested_tensor_from_jagged(values, offsets), weight)
    heads = functional.layer_norm(tokens, (64,)).unflatten(-1, (2, 32)).transpose(1, 2)
    found = functional.scaled_dot_product_attention(heads, heads, heads)
    return found.transpose(1, 2).flatten(-2).mean(1)


def _layouts(count: int) -> dict[str, Case]:
    edges, dense = torch.randint(count, (2, 10 * count)), torch.randn(count, 64)
    matrix = torch.sparse_coo_tensor(edges, torch.randn(10 * count), (count, count)).coalesce()
    offsets = functional.pad(torch.randint(count // 4, (7,)).mul(4).sort().values, (1, 0))
    return {
        "COO times dense": (torch.mm, [matrix, dense]),
        "CSR times dense": (torch.mm, [matrix.to_sparse_csr(), dense]),
        "a jagged layer": (_layer, [dense[: offsets[-1]], offsets, torch.randn(64, 64)]),
    }


def _time_steps(device: str, steps: int) -> None:
    from bench.programs import PROGRAMS
    from bench.setting import Setting

    step, seconds = PROGRAMS["deep"].make(Setting(device)), []
    for _ in range(steps):
        start = time.thread_time()
        step().item()
        seconds.append(time.thread_time() - start)
    print(statistics.quantiles(seconds[steps // 2 :], n=10)[0])


def _cost_of_run(rounds: int, steps: int) -> Iterator[Verdict]:
    def seconds(device: str, *launcher: str) -> float:
        command = [sys.executable, *launcher, "-m", "bench.porting", f"--steps={steps}"]
        return float(subprocess.check_output([*command, f"--step-on={device}"]))

    times = [(seconds("tpu"), seconds("cuda", "-m", "deferfuse", "run")) for _ in range(rounds)]
    plain, redirected = map(min, zip(*times, strict=True))
    title = f"The deep Llama's host time under `deferfuse run`, against {plain * 1e3:.2f} ms"
    yield Verdict(title, redirected / plain, None, 1.03)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.porting", description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="of the large weight")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600, help="0 leaves `deferfuse run` out")
    parser.add_argument("--step-on", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    if options.step_on:
        return _time_steps(options.step_on, options.steps)
    side = options.side
    groups = {
        "8 x 256": _products(8, 256),
        f"1 x {side}": _products(1, side),
        f"128 x {side}": _products(128, side),
        "256 rows": _layouts(256),
        f"{2 * side} rows": _layouts(2 * side),
    }
    cases = {f"{name}, {size}": case for size in groups for name, case in groups[size].items()}
    verdicts = [*compare(cases, options.rounds, rtol=2e-2, atol=2e-2)]
    verdicts += _cost_of_run(options.rounds, options.steps) if options.steps else []
    print(report.verdict_table(verdicts))


if __name__ == "__main__":
    main()
