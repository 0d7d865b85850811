"""Writes a random step function as source text, which is also how a failure is shown.

Most of its ops are exactly rounded, so their results must equal the CPU's after any cancellation.
The others end a chain: they are compared within a tolerance, and must each have one value.
"""

import random
from typing import NamedTuple

import torch

WIDTH, ROWS = 6, 10
_NUMBERS = (0.1, -3.0, 1.7e9, 1e-20, 128**-0.5, 1e25, -1e10)
_MAGNITUDES = (1, 1, 1, 30, 1e-25, 1e-10, 1e10, 1e25)
_SPECIAL = (0.0, -0.0, 1.0, -1e9, torch.inf, -torch.inf, torch.nan, 3e38)

# Adding 0 gives a zero one sign, where the choice between 0 and -0 is free.
_EXACT = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / {b}", "{a} * {n}", "{a} + {n}", "-{a}"),
    *("{a} * {a} - {b} * {b}", "{a} * {b} - {b} * {a}.clone()", "{a} / {b} / {b}"),
    *("({a} + {b}) - {b}", "({a} + {n}) + {m}", "{a} * {n} * {m}", "{a} / ({b} / {c})"),
    *("{a} * {b} + {c}", "{a} * {b} + {a} * {c}", "{a} / {b}[:, :1]", "{a}.abs()", "{a}.clone()"),
    *("{a} - ({a}.amax(1, keepdim=True) + 0)", "{a} - ({a}.amin() + 0)", "{a}.relu() + 0"),
    *(
        "torch.where({a} > {b}, {a}, {c})",
        "torch.maximum({a}, {b}) + 0",
        "{a}.nan_to_num(1.0, 2.0, 3.0)",
    ),
    *("{a}.bfloat16().to({a}.dtype)", "({a}.double() * {b}).to({a}.dtype)", "{a} * {s}[0]"),
    *(
        "{a}.flip(0)",
        "{a}.roll(turn, 1)",
        "torch.cat([{a}[1:], {b}[:1]])",
        "{a}.t().contiguous().t()",
    ),
    *("{a}.masked_fill({b} < 0, {n})", "{a}.tril(turn - 2)", "{a} - {a}[turn % 2]"),
)
_ALIASES = ("{a}[:]", "{a}.t().t()", "{a}.detach()")
_WRITES = (
    *(
        "{a}.mul_({n})",
        "{a}.add_({b}.clone())",
        "{a}[:, 1::2].mul_({n})",
        "{a}[turn % 2].fill_({n})",
    ),
    *("{a}[1:] = {b}[:-1] * {c}[1:]", "{a}.t()[2].div_({b}[:, 0].clone())", "{a}.copy_({b} * {c})"),
)
_UPDATES = (
    *(
        "{s}.add_({row})",
        "{s}.sub_({row}).mul_(0.5)",
        "{s}[turn % 3] = {row}",
        "{s}[:, 2:].mul_({row}[2:])",
    ),
    *("{s}.copy_({row})", "torch.mul({s}.clone(), {row}, out={s})", "{s}[places] = {row}"),
    *(
        "{s}.index_add_(0, places, {row}.expand(2, -1))",
        "torch._foreach_add_([s0, s1], [{row}, {row}])",
    ),
)
_INEXACT = (
    *(
        "{a}.softmax(1)",
        "{a}.log_softmax(1)",
        "{a}.logsumexp(1)",
        "{a}.exp()",
        "{a}.sqrt()",
        "{a}.tanh()",
    ),
    *(
        "{a}.abs().exp().log()",
        "({a}.abs().exp() * (-{b}.abs()).clamp(min=-80).exp()).isinf()",
        "{a}.sigmoid()",
        "{a}.abs().rsqrt()",
    ),
    *(
        "{a}.abs().clamp(max=1e30).mean(1)",
        "{a}.abs().clamp(max=1e30).sum(0)",
        "{a}.abs().sqrt().log()",
    ),
)
_ONE_VALUE = (
    *(
        "{a}.softmax(1)",
        "{a}.mean(0)",
        "{a}.var(1)",
        "{a}.norm(dim=1)",
        "{a} @ {s}.t()",
        "{a}.cumsum(0)",
    ),
    *(
        "F.layer_norm({a}, (6,))",
        "F.gelu({a})",
        "torch.addcmul({a}, {b}, {c})",
        "{a}.lerp({b}, 0.3)",
    ),
    *("F.avg_pool1d({a}, 3)", "F.normalize({a})", "{a}.prod(1)", "F.silu({a})", "{a}.pow(3)"),
    *(
        "F.mse_loss({a}, {b}, reduction='none')",
        "torch.outer({a}[0], {b}[0])",
        "{a}.add({b}, alpha=0.3)",
    ),
)


class Program(NamedTuple):
    source: str
    dtype: torch.dtype
    sizes: list[int]  # of each step's batch
    bad_step: int | None  # whose index is out of range


class _Writer:
    def __init__(self, generator):
        self.generator, self.names, self.lines = generator, ["x", "y"], []

    def fill(self, patterns, **given):
        pick = self.generator.choice
        tensors = {key: pick(self.names[-pick((2, 4, 99)) :]) for key in "abc"}
        numbers = {key: pick(_NUMBERS) for key in "nm"}
        return pick(patterns).format(**tensors, **numbers, s=pick(("s0", "s1")), **given)

    def define(self, expression):
        self.names.append(f"v{len(self.names)}")
        self.lines.append(f"{self.names[-1]} = {expression}")

    def compute(self, count):
        for _ in range(count):
            chance = self.generator.random()
            if chance < 0.7:
                self.define(self.fill(_EXACT))
            elif chance < 0.8:
                self.define(self.fill(_ALIASES))
            elif chance < 0.97:
                self.lines.append(self.fill(_WRITES))
            else:
                self.lines.append(f"exact.append({self.names[-1]}[0, 0].item())")

    def update(self, source):
        row = f"{source}.nan_to_num(1.0, 2.0, 3.0).clamp(-9, 9)[0]"
        self.lines.append(self.fill(_UPDATES, row=row))


def write(seed):
    generator = random.Random(seed)
    writer = _Writer(generator)
    writer.compute(generator.randint(2, 8))
    writer.update(generator.choice(writer.names))
    # On the CPU a bad index ends the step here.
    writer.define(writer.fill(("s0[index] + {a}", "F.embedding(index, s1) * {a}")))
    found = writer.names[-1]
    writer.lines.append(f"found = {found}.clone()")
    writer.compute(generator.randint(0, 6))
    for _ in range(generator.randint(1, 2)):
        writer.update(generator.choice(("found", *writer.names[-2:])))
    writer.lines += [f"close.append({writer.fill(_INEXACT)})" for _ in range(2)]
    for _ in range(2):
        writer.lines.append(f"z = {writer.fill(_ONE_VALUE)}")
        writer.lines.append("single.append((z, z - z.amax(), z - z.flip(0)))")
    kept = ", ".join(["found", *generator.sample(writer.names, 3)])
    lines = [
        "def step(x, y, index, places, s0, s1, turn):",
        *("exact, close, single, index = [], [], [], index.long()", *writer.lines),
        f"return [*exact, {kept}], close, single",
    ]
    sizes = [generator.randint(2, 40) for _ in range(5)] if seed % 3 == 0 else [7] * 3
    dtype = generator.choice((torch.float32, torch.float32, torch.float32, torch.float64))
    return Program("\n    ".join(lines), dtype, sizes, generator.choice((None, 0, 1, 1)))


def batch(generator, size, dtype):
    def values():
        rows = torch.tensor([generator.choice(_MAGNITUDES) for _ in range(size)], dtype=dtype)
        made = torch.randn(size, WIDTH, dtype=dtype) * rows[:, None]
        for _ in range(generator.choice((0, 0, 1, 3))):
            made[generator.randrange(size), generator.randrange(WIDTH)] = generator.choice(_SPECIAL)
        return made

    x = values()
    y = x.clone() if generator.random() < 0.2 else values()
    # Only the device can check an index that comes as a float.
    index = torch.randint(ROWS, (size,)).to(generator.choice((torch.int64, torch.float32)))
    return x, y, index, torch.randperm(ROWS)[:2]
