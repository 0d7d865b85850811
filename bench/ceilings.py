"""Each workload written by hand as one `jax.jit`: what XLA can do with no PyTorch in the way.

They start from the same weights and data as the workloads, and their results are checked too.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from bench import models, workloads

Weights = dict[str, Array]
Step = Callable[[], Any]


def _array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return _array(tensor.float()).astype(jnp.bfloat16)
    return jnp.array(tensor.detach().numpy())


def _weights(model: torch.nn.Module) -> Weights:
    return {name: _array(parameter) for name, parameter in model.named_parameters()}


def _linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _standardize(x: Array, axes: Any, epsilon: float = 1e-5) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(axes, keepdims=True) + epsilon)


def _norm(weights: Weights, name: str, x: Array, axes: Any = -1, epsilon: float = 1e-5) -> Array:
    return _standardize(x, axes, epsilon) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _attention(parts: Any, heads: int, causal: bool) -> Array:
    query, key, value = (part.reshape(*part.shape[:2], heads, -1) for part in parts)
    return jax.nn.dot_product_attention(query, key, value, is_causal=causal).reshape(parts[0].shape)


def _adamw(rate: float, state: Any, gradients: Any) -> Any:
    weights, first, second, count = state
    count = count + 1
    first = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, first, gradients)
    second = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new * new, second, gradients)

    def update(weight: Array, mean: Array, square: Array) -> Array:
        change = rate / (1 - 0.9**count) * mean / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return (weight * (1 - rate * 0.01) - change).astype(weight.dtype)

    return jax.tree.map(update, weights, first, second), first, second, count


def _optimizer_state(weights: Any) -> Any:
    return (
        weights,
        jax.tree.map(jnp.zeros_like, weights),
        jax.tree.map(jnp.zeros_like, weights),
        jnp.float32(0),
    )


def _carrying(function: Callable[..., Any], state: Any) -> Callable[..., Any]:
    """Jit `function(state, ...) -> (state, result)`, donating the state and keeping the new one."""
    compiled = jax.jit(function, donate_argnums=0)

    def call(*arguments: Any) -> Any:
        nonlocal state
        state, result = compiled(state, *arguments)
        return state if result is None else result

    return call


def tiny_chain() -> Step:
    def chain(x: Array) -> Array:
        y = x
        for _ in range(workloads.TINY_OPS // 2):
            y = y * x + x
        return y

    return partial(jax.jit(chain), _array(workloads.tiny_input()))


def large_chain() -> Step:
    return partial(jax.jit(workloads.thirteen_ops), *map(_array, workloads.chain_inputs()))


def norm_and_softmax() -> Step:
    function = jax.jit(
        lambda x, weight, bias: jax.nn.softmax((_standardize(x, -1) * weight + bias) * 0.5)
    )
    return partial(function, *map(_array, workloads.norm_inputs()))


def optimizer_step() -> Step:
    weights, gradients = (
        [*map(_array, each)] for each in zip(*workloads.optimizer_inputs(), strict=True)
    )
    update = _carrying(
        lambda state, gradients: (_adamw(1e-3, state, gradients), None), _optimizer_state(weights)
    )
    return lambda: update(gradients)[0][-1]


def training(
    make_task: Callable[[], workloads.Task], forward: Callable[[Weights, Array], Array]
) -> Step:
    model, batches = make_task()
    stream = cycle([(inputs.numpy(), labels.numpy()) for inputs, labels in batches])

    def loss_of(weights: Weights, inputs: Array, labels: Array) -> Array:
        scores = jax.nn.log_softmax(forward(weights, inputs).astype(jnp.float32))
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()

    def update(state: Any, inputs: Array, labels: Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(state[0], inputs, labels)
        return _adamw(1e-4, state, gradients), loss

    step = _carrying(update, _optimizer_state(_weights(model)))
    return lambda: step(*next(stream))


def _mlp(weights: Weights, x: Array) -> Array:
    for name in ("0", "2", "4"):
        x = jax.nn.relu(_linear(weights, name, x))
    return _linear(weights, "6", x)


def _gpt(shape: workloads.Shape, weights: Weights, tokens: Array) -> Array:
    x = weights["tokens.weight"][tokens] + weights["positions.weight"]
    for block in (f"blocks.{index}" for index in range(shape.layers)):
        parts = _linear(weights, f"{block}.qkv", _norm(weights, f"{block}.attention_norm", x))
        x += _linear(
            weights, f"{block}.out", _attention(jnp.split(parts, 3, -1), shape.heads, True)
        )
        hidden = _linear(weights, f"{block}.up", _norm(weights, f"{block}.mlp_norm", x))
        x += _linear(weights, f"{block}.down", jax.nn.gelu(hidden, approximate=False))
    return _norm(weights, "norm", x) @ weights["tokens.weight"].T


def _resnet(weights: Weights, x: Array) -> Array:
    def convolution(name: str, x: Array, stride: int) -> Array:
        kernel = weights[f"{name}.0.weight"]
        padding = [(kernel.shape[-1] // 2,) * 2] * 2
        if min(x.shape[1:3]) // stride < kernel.shape[-1]:
            # XLA would swap a kernel with a smaller image, and take fifty times as long.
            x, rows = jnp.pad(x, [(0, 0), *padding, (0, 0)]), x.shape[1]
            taps = [x[:, i : i + rows : stride, j : j + rows : stride] for i, j in np.ndindex(3, 3)]
            x = lax.collapse(jnp.stack(taps, -1), 3) @ lax.collapse(kernel, 1).T
            return _norm(weights, f"{name}.1", x, (0, 1, 2))
        x = lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC")
        )
        return _norm(weights, f"{name}.1", x, (0, 1, 2))

    x = jax.nn.relu(convolution("0", x.transpose(0, 2, 3, 1), 2))
    x = lax.reduce_window(
        x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    for block in range(3, 11):
        stride = 2 if f"{block}.shortcut.0.weight" in weights else 1
        shortcut = convolution(f"{block}.shortcut", x, stride) if stride == 2 else x
        x = jax.nn.relu(convolution(f"{block}.first", x, stride))
        x = jax.nn.relu(convolution(f"{block}.second", x, 1) + shortcut)
    return _linear(weights, "13", x.mean((1, 2)))


def bert_inference() -> Step:
    model, tokens = workloads.bert_task()

    def forward(weights: Weights, tokens: Array) -> Array:
        norm, linear = partial(_norm, weights, epsilon=1e-12), partial(_linear, weights)
        words, places, kinds = (
            weights[f"embeddings.{each}_embeddings.weight"]
            for each in ("word", "position", "token_type")
        )
        x = norm("embeddings.LayerNorm", words[tokens] + kinds[0] + places[: tokens.shape[1]])
        for layer in (f"encoder.layer.{index}" for index in range(model.config.num_hidden_layers)):
            parts = [
                linear(f"{layer}.attention.self.{each}", x) for each in ("query", "key", "value")
            ]
            attended = linear(
                f"{layer}.attention.output.dense",
                _attention(parts, model.config.num_attention_heads, False),
            )
            x = norm(f"{layer}.attention.output.LayerNorm", x + attended)
            hidden = jax.nn.gelu(linear(f"{layer}.intermediate.dense", x), approximate=False)
            x = norm(f"{layer}.output.LayerNorm", x + linear(f"{layer}.output.dense", hidden))
        return x

    return partial(jax.jit(forward), _weights(model), tokens.numpy())


def decoding() -> Step:
    sizes = workloads.DECODER
    weights, heads, size = (
        _weights(models.Decoder(**sizes)),
        sizes["heads"],
        sizes["width"] // sizes["heads"],
    )

    def rotate(x: Array, position: Array) -> Array:
        angles = position * 10000 ** (-jnp.arange(size // 2) / (size // 2))
        (first, second), cosine, sine = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cosine - second * sine, first * sine + second * cosine], -1)

    def forward(caches: list[Array], weights: Weights, token: Array, position: Array) -> Any:
        def projected(norm: str, name: str, x: Array) -> Array:
            return _linear(
                weights, name, x * lax.rsqrt((x * x).mean() + 1e-6) * weights[f"{norm}.weight"]
            )

        x, updated = weights["tokens.weight"][token], []
        for index, cache in enumerate(caches):
            block = f"blocks.{index}"
            query, key, value = projected(f"{block}.attention_norm", f"{block}.qkv", x).reshape(
                3, heads, size
            )
            updated.append(cache.at[:, :, position].set(jnp.stack([rotate(key, position), value])))
            scores = jnp.einsum("hd,hld->hl", rotate(query, position), updated[-1][0]) / size**0.5
            shares = jax.nn.softmax(jnp.where(jnp.arange(128) <= position, scores, -jnp.inf))
            x += _linear(
                weights, f"{block}.out", jnp.einsum("hl,hld->hd", shares, updated[-1][1]).ravel()
            )
            gate, up = jnp.split(projected(f"{block}.mlp_norm", f"{block}.gate_and_up", x), 2)
            x += _linear(weights, f"{block}.down", jax.nn.silu(gate) * up)
        return updated, _linear(weights, "head", x).argmax()

    choose = _carrying(forward, [jnp.zeros((2, heads, 128, size)) for _ in range(sizes["layers"])])

    def step() -> np.ndarray:
        tokens = [1]
        for position in range(workloads.DECODED_TOKENS):
            tokens.append(int(choose(weights, tokens[-1], position)))
        return np.array(tokens)

    return step


def stencil() -> Step:
    def simulate(grid: Array) -> Any:
        def advance(_: int, grid: Array) -> Array:
            return grid.at[1:-1, 1:-1].set(workloads.diffused(grid))

        return lax.fori_loop(0, workloads.STENCIL_STEPS, advance, grid), None

    return _carrying(simulate, _array(workloads.stencil_input()))


CEILINGS: dict[str, Callable[[], Step]] = {
    "tiny": tiny_chain,
    "chain": large_chain,
    "norm": norm_and_softmax,
    "adamw": optimizer_step,
    "mlp": partial(training, workloads.mlp_task, _mlp),
    "gpt": partial(training, workloads.gpt_task, partial(_gpt, workloads.SMALL_GPT)),
    "gpt2": partial(training, workloads.gpt2_task, partial(_gpt, workloads.GPT2)),
    "resnet": partial(training, workloads.resnet_task, _resnet),
    "bert": bert_inference,
    "decode": decoding,
    "stencil": stencil,
}


def bare_launches() -> Step:
    """The tiny chain as one bare PjRt launch for each op: the floor of Strict mode."""
    x = _array(workloads.tiny_input())
    multiply, add = (
        jax.jit(op).lower(x, x).compile().runtime_executable() for op in (lax.mul, lax.add)
    )

    def step() -> Array:
        y = x
        for _ in range(workloads.TINY_OPS // 2):
            (y,) = add.execute([*multiply.execute([y, x]), x])
        return y

    return step
