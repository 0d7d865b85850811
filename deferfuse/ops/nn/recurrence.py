"""A recurrent layer's loop over time as one differentiable op, whatever the sequence's length.

Order 0 of the op is the loop, and each further order is the backward of the one before: it takes
that one's inputs, results and result gradients, and gives the gradients of its inputs. Order 0 also
gives what it *recalled*, the hidden state's share of the gates, which saves order 1 a product.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from deferfuse.backends.pjrt import client
from deferfuse.ops.dtypes import cast, widen
from deferfuse.ops.linalg.matmul import matrix_product
from deferfuse.ops.nn.recurrent_cells import gru_cell, lstm_cell
from deferfuse.ops.own_ops import define
from deferfuse.ops.registry import Shapes, lowering

Arrays = Sequence[Array]

# From the input's and the hidden state's shares of the gates, and the old state, to the new state.
_CELLS: dict[str, Callable[[Array, Array, Arrays], Arrays]] = {
    "lstm": lambda fresh, recalled, state: lstm_cell(fresh, recalled, state[1])[:2],
    "gru": lambda fresh, recalled, state: gru_cell(fresh, recalled, state[0])[:1],
    "rnn_tanh": lambda fresh, recalled, state: [jnp.tanh(fresh + recalled)],
    "rnn_relu": lambda fresh, recalled, state: [jax.nn.relu(fresh + recalled)],
}


def _counts(kind: str, order: int) -> tuple[int, int]:
    """How many inputs and results an order has."""
    results = 2 if kind == "lstm" else 1
    inputs = 3 + results
    for _ in range(order):
        inputs, results = inputs + 2 * results, inputs
    return inputs, results


def _apart(step: Any) -> Any:
    """A kernel that also picks out its step would not be vectorized."""
    return jax.tree.map(client.backend().computed_once, step)


class _Loop:
    """The inputs are the gates' share of every step's input, a weight, a bias and the state."""

    def __init__(self, live: Array | None, kind: str, reverse: bool, precision: str) -> None:
        self.live, self.kind, self.reverse = live, kind, reverse
        self.product = partial(matrix_product, precision=precision)

    def _step(self, live: Array | None, fresh: Array, recalled: Array, old: Arrays) -> list[Array]:
        pairs = zip(_CELLS[self.kind](widen(fresh), recalled, old), old, strict=True)
        # A sequence keeps its state through the steps that it does not have.
        return [
            cast(new if live is None else jnp.where(live[:, None], new, each), each.dtype)
            for new, each in pairs
        ]

    def states(self, gates: Array, weight: Array, bias: Array, *start: Array) -> list[Array]:
        """The states after each step, and then what each recalled."""
        transposed = weight.T

        def advance(state: list[Array], step: Any) -> tuple[list[Array], list[Array]]:
            live, fresh = _apart(step)
            recalled = self.product(state[0], transposed)
            state = self._step(live, fresh, recalled + widen(bias), state)
            return state, [*state, recalled]

        return lax.scan(advance, list(start), (self.live, gates), reverse=self.reverse)[1]

    def _before_each_step(self, start: Array, states: Array) -> Array:
        parts = [states[1:], start[None]] if self.reverse else [start[None], states[:-1]]
        return jnp.concatenate(parts)

    def gradients(
        self, gates: Array, weight: Array, bias: Array, *rest: Array, recalled: Array | None = None
    ) -> list[Array]:
        """Only the product that carries the gradient back in time stays inside the loop."""
        count = len(rest) // 3
        start, states, of_states = rest[:count], rest[count:-count], rest[-count:]
        old = list(map(self._before_each_step, start, states))
        hidden = lax.collapse(old[0], 0, 2)
        if recalled is None:
            recalled = self.product(hidden, weight.T).reshape(gates.shape)

        def retreat(carried: list[Array], step: Any) -> tuple[list[Array], Arrays]:
            live, given, fresh, share, state = _apart(step)
            pull_back = jax.vjp(partial(self._step, live), fresh, share + widen(bias), state)[1]
            of_fresh, of_recalled, of_old = pull_back(list(map(jnp.add, carried, given)))
            of_recalled = cast(of_recalled, weight.dtype)
            of_old[0] = cast(of_old[0] + self.product(of_recalled, weight), weight.dtype)
            # Only a GRU treats the two shares of its gates differently.
            return of_old, [of_fresh, of_recalled] if self.kind == "gru" else [of_fresh]

        steps = (self.live, of_states, gates, recalled, old)
        zeros = [jnp.zeros_like(each) for each in start]
        of_start, of_gates = lax.scan(retreat, zeros, steps, reverse=not self.reverse)
        rows = lax.collapse(of_gates[-1], 0, 2)
        of_parameters = self.product(rows.T, hidden), jnp.sum(widen(rows), 0)
        return [of_gates[0], *(cast(each, weight.dtype) for each in of_parameters), *of_start]

    def run(self, order: int, *inputs: Array) -> list[Array]:
        if order < 2:
            return (self.gradients if order else self.states)(*inputs)
        count, results = _counts(self.kind, order - 1)
        pull_back = jax.vjp(partial(self.run, order - 1), *inputs[:count])[1]
        return list(pull_back(list(inputs[-results:])))


def _empty_results(
    inputs: list[Tensor],
    recalled: Tensor | None,
    live: Tensor | None,
    kind: str,
    reverse: bool,
    order: int,
) -> list[Tensor]:
    if order:
        return [each.new_empty(each.shape) for each in inputs[: _counts(kind, order)[1]]]
    gates, wide = inputs[0], torch.promote_types(inputs[0].dtype, torch.float32)
    states = [each.new_empty(len(gates), *each.shape) for each in inputs[3:]]
    return [*states, gates.new_empty(gates.shape, dtype=wide)]


_OP = define(
    "recurrence(Tensor[] inputs, Tensor? recalled, Tensor? live, str kind, bool reverse, "
    "int order) -> Tensor[]",
    _empty_results,
)


@lowering(_OP, shapes=Shapes.META, pads=True)
def recurrence(
    inputs: list[Array],
    recalled: Array | None,
    live: Array | None,
    kind: str,
    reverse: bool,
    order: int,
    *,
    precision: str,
) -> list[Array]:
    loop = _Loop(live, kind, reverse, precision)
    return (
        loop.run(order, *inputs) if recalled is None else loop.gradients(*inputs, recalled=recalled)
    )


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        recalled: Tensor | None,
        live: Tensor | None,
        kind: str,
        reverse: bool,
        order: int,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        results = _OP(inputs, recalled, live, kind, reverse, order)
        context.next_order = live, kind, reverse, order + 1
        context.save_for_backward(None if order else results.pop(), *inputs, *results)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        recalled, *saved = context.saved_tensors
        return (None,) * 5 + Recurrence.apply(recalled, *context.next_order, *saved, *gradients)
