from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from torch.testing import assert_close
from torch.tpu.pallas import jax_op

import deferfuse
from tests.support import finish, on_device, start_python


def add_kernel(first, second, total):
    total[...] = first[...] + second[...]


def add_in_blocks(first: jax.Array, second: jax.Array) -> jax.Array:
    rows = pl.BlockSpec((8, first.shape[1]), lambda step: (step, 0))
    return pl.pallas_call(
        add_kernel,
        out_shape=jax.ShapeDtypeStruct(first.shape, first.dtype),
        grid=(len(first) // 8,),
        in_specs=[rows, rows],
        out_specs=rows,
    )(first, second)


add = jax_op("tests::add", add_in_blocks)
add_donating = jax_op("tests::add_donating", add_in_blocks, donate_argnums=(0,))


@torch.tpu.pallas.jax_op("tests::wave")
def wave(
    x: jax.Array, shift: jax.Array | None = None, scale: float = 2.0, *, kind: str = "sin"
) -> tuple[jax.Array, jax.Array]:
    y = getattr(jnp, kind)(x * scale + (0 if shift is None else shift))
    return y, jnp.argmax(y.real, -1)


@pytest.fixture(autouse=True)
def no_fallback():
    yield
    assert not deferfuse.stats().fallbacks


def test_a_pallas_kernel_is_recorded_like_any_op(mode):
    x, y = torch.randn(128, 16), torch.randn(32, 128)
    result = add(x.to("tpu").t() * 2, y.to("tpu")[16:]).relu()
    assert result.device.type == "tpu"
    assert_close(result.cpu(), (x.t() * 2 + y[16:]).relu())
    assert deferfuse.stats().recorded_ops == 3
    assert deferfuse.stats().launches == (1 if mode is torch.tpu.EagerMode.DEFER_AND_FUSE else 3)


def test_an_unused_result_is_not_computed(fused):
    x = on_device(16, 128)
    add(x, x)
    torch.tpu.synchronize()
    assert deferfuse.stats().eliminated_ops == 1


def test_static_arguments_and_several_results(fused):
    x, shift = torch.randn(3, 5), torch.tensor(0.5)
    y, peaks = wave(x.to("tpu"))
    assert_close((y.cpu(), peaks.cpu()), ((x * 2).sin(), (x * 2).sin().argmax(-1).int()))
    assert_close(wave(x.to("tpu"), shift, 3, kind="cos")[0].cpu(), (x * 3 + shift).cos())
    deferfuse.reset_stats()
    assert_close(wave(x.to("tpu"), shift + 1, 3, kind="cos")[0].cpu(), (x * 3 + shift + 1).cos())
    assert deferfuse.stats().compiles == 0


def test_other_forms_of_signature(fused):
    @jax_op("tests::pieces")
    def pieces(
        arrays: "list[jax.Array]",
        cuts: tuple[int, ...] = (1,),
        dtype: jnp.dtype = jnp.bfloat16,
        *,
        factor: jax.Array | None = None,
    ) -> list[jax.Array]:
        return jnp.split((jnp.concatenate(arrays) * factor).astype(dtype), cuts)

    @jax_op("tests::count")
    @partial(jax.jit, static_argnums=0)
    def count(length: "int", /) -> tuple["jax.Array"]:
        return (jnp.arange(length),)

    @jax_op("tests::nothing")
    def nothing() -> None: ...

    def shifted(kind: str, x: jax.Array, table: dict) -> jax.Array:
        return x + table[kind]

    x = torch.randn(3)
    leaf = x.to("tpu").requires_grad_()
    results = pieces([leaf, leaf], [2, 3], torch.float32, factor=leaf[0])
    assert_close([each.cpu() for each in results], list((x.repeat(2) * x[0]).split([2, 1, 3])))
    results[1].sum().backward()
    assert_close(leaf.grad.cpu(), torch.stack([x[2], x[1] * 0, x[0]]))
    assert [each.dtype for each in pieces([leaf], factor=leaf)] == [torch.bfloat16] * 2
    assert_close(count(3), [torch.arange(3, dtype=torch.int32, device="tpu")])
    assert nothing() is None
    bound = jax_op("tests::bound", partial(shifted, "one", table={"one": 1}))
    assert_close(bound(x.to("tpu")).cpu(), x + 1)


def test_64_bit_tensors_keep_their_bits(fused):
    large = torch.full((8, 128), 2**40 + 1)
    assert_close(add(large.to("tpu"), large.to("tpu")).cpu(), large * 2)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_first_and_second_gradients(fused, dtype):
    def gradients(function, device):
        torch.manual_seed(0)
        x, shift, weight = (torch.randn(3, 5, dtype=dtype).to(device) / 4 for _ in range(3))
        leaves = x.requires_grad_(), shift.requires_grad_()
        first = torch.autograd.grad(function(*leaves), leaves, weight, create_graph=True)
        return [each.cpu() for each in (*first, *torch.autograd.grad(first[0], leaves, weight))]

    assert_close(
        gradients(lambda x, shift: wave(x, shift, kind="cos")[0], "tpu"),
        gradients(lambda x, shift: (x * 2 + shift).cos(), "cpu"),
    )


def test_a_pallas_kernel_gets_its_gradient_in_either_of_two_ways(fused):
    x = on_device(16, 128).requires_grad_()
    with pytest.raises(RuntimeError, match=r"cannot differentiate tests::add.*register_autograd"):
        add(x, x).sum().backward()

    in_jax = jax.custom_vjp(add_in_blocks)
    in_jax.defvjp(lambda x, y: (add_in_blocks(x, y), None), lambda _, slope: (slope, slope))
    in_torch = jax_op("tests::in_torch", add_in_blocks)
    in_torch.register_autograd(lambda ctx, slope: (slope, slope))
    for op in (jax_op("tests::in_jax", in_jax), in_torch):
        (gradient,) = torch.autograd.grad(op(x, x * 2).sum(), x)
        assert_close(gradient.cpu(), torch.full((16, 128), 3.0))


def test_donation_reuses_the_buffer(mode):
    from deferfuse.frontends.device.tape import value_of
    from deferfuse.runtime.runtime import runtime

    def address(tensor):
        torch.tpu.synchronize()
        return runtime._values.buffers[value_of(tensor)].unsafe_buffer_pointer()

    x, y = torch.randn(16, 128), torch.randn(16, 128)
    given, kept = x.to("tpu") + 0, y.to("tpu")
    before = address(given)
    result = add_donating(given, kept)
    assert address(result) == before
    for read in (given.cpu, lambda: (given + 1).cpu()):
        with pytest.raises(RuntimeError, match="donated it to tests::add_donating"):
            read()
    given.copy_(result)
    given.copy_(add_donating(given, kept))
    assert_close((given.cpu(), kept.cpu()), (x + y + y, y))


def test_what_is_still_needed_is_not_donated(fused):
    x = torch.randn(32, 128)
    whole, other = x.to("tpu"), x[:16].to("tpu")
    earlier = other * 2
    result = add_donating(other, add_donating(whole[:16], whole[16:]))
    assert_close((whole.cpu(), earlier.cpu()), (x, x[:16] * 2))
    assert_close(result.cpu(), x[:16] + (x[:16] + x[16:]))

    @jax_op("tests::square", donate_argnums=0)
    def square(x: jax.Array) -> jax.Array:
        return x * x

    square(whole.requires_grad_()).sum().backward()
    assert_close(whole.grad.cpu(), x * 2)


def test_cpu_tensors_in_a_block_and_outside():
    x = torch.randn(16, 128, requires_grad=True)
    with deferfuse.defer_and_fuse():
        y, _ = wave(x + 1)
        y.backward(add(x.detach(), x.detach()))
    assert deferfuse.stats().launches == 1
    assert_close((y, x.grad), ((2 * x + 2).sin(), 4 * x * (2 * x + 2).cos()))
    with deferfuse.defer_and_fuse():
        small, on_tpu = wave(x[:1, 0])[0], wave(x.to("tpu"))[0]
    assert_close((small, on_tpu.cpu()), ((x[:1, 0] * 2).sin(), (x * 2).sin()))
    assert_close(add(x.bfloat16(), x.bfloat16()), x.bfloat16() * 2)


def test_the_op_passes_pytorch_s_checks(fused):
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(wave, (on_device(16, 128),), {"kind": "cos"}, test_utils=checks)


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(fused, dynamic):
    @torch.compile(backend="tpu", fullgraph=True, dynamic=dynamic)
    def step(x, state):
        state.copy_(add_donating(state, state))
        return (wave(x, scale=3.0)[0] * state).sum()

    x, state = on_device(16, 128).requires_grad_(), torch.ones(16, 128).to("tpu")
    for factor in (2, 4):
        (gradient,) = torch.autograd.grad(step(x, state), x)
        assert_close(gradient.cpu(), 3 * factor * (3 * x.cpu()).cos())


def test_sizes_that_vary_are_not_padded(fused):
    @jax_op("tests::centred")
    def centred(x: jax.Array) -> jax.Array:
        return x - x.mean()

    for length in range(17, 24):
        x = torch.randn(length)
        assert_close((centred(x.to("tpu") * 2) + 1).cpu(), 2 * (x - x.mean()) + 1)


def test_a_pipeline_with_copies_and_semaphores_is_interpreted(fused):
    @jax_op("tests::pipelined")
    def pipelined(x: jax.Array) -> jax.Array:
        def kernel(source, target):
            rows = pl.BlockSpec((8, pltpu.get_tpu_info().num_lanes), lambda step: (step, 0))
            pipeline = pltpu.emit_pipeline(
                add_kernel, grid=(2,), in_specs=[rows] * 2, out_specs=rows
            )
            pipeline(source, source, target)

        anywhere = pl.BlockSpec(memory_space=pl.ANY)
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, result, in_specs=[anywhere], out_specs=anywhere)(x)

    x = torch.randn(16, 128)
    assert_close(pipelined(x.to("tpu")).cpu(), x * 2)


def test_a_tpu_s_own_random_bits_are_not_made_up():
    @jax_op("tests::bits")
    def bits() -> jax.Array:
        def kernel(target):
            pltpu.prng_seed(1)
            target[...] = pltpu.prng_random_bits(target.shape)

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), jnp.int32))()

    with pytest.raises(NotImplementedError, match="random bits"):
        bits()


def test_a_kernel_compiles_to_mosaic_or_is_refused_by_name(fused, libtpu):
    x = on_device(16, 128)
    result = add(x, x * 2)
    assert 'custom_call_target="tpu_custom_call"' in deferfuse.compile_for("v6e", result).hlo
    assert_close(result.cpu(), x.cpu() * 3)
    with pytest.raises(deferfuse.CompileError, match=r"tests__add at test_jax_op\.py"):
        deferfuse.compile_for("v6e", add(x.double(), x.double()))


def test_a_function_that_calls_python_falls_back(fused):
    seen = []

    @jax_op("tests::watched")
    def watched(x: jax.Array) -> jax.Array:
        jax.debug.callback(lambda value: seen.append(float(value)), x.sum())
        return x + 1

    with pytest.warns(deferfuse.FallbackWarning, match="calls back into Python"):
        assert watched(watched(torch.ones(2).to("tpu"))).tolist() == [3, 3]
    assert seen == [2, 4]
    assert deferfuse.stats().fallbacks == {"deferfuse::tests__watched": 2}
    deferfuse.reset_stats()


def test_an_edit_changes_the_key(fused):
    def define(block, table):
        def kernel(source, target):
            target[...] = source[...]

        @jax_op("tests::edited")
        def edited(x: jax.Array) -> jax.Array:
            rows = pl.BlockSpec((8, 128), lambda: (block, 0))
            result = jax.ShapeDtypeStruct((8, 128), x.dtype)
            return pl.pallas_call(kernel, result, in_specs=[rows])(x) + table

        return edited

    x, table = torch.randn(16, 128), np.zeros((8, 128), "float32")
    edited_table = table.copy()
    edited_table[4, 64] = 1
    versions = [(0, table), (1, table), (1, edited_table), (0, table)]
    ops, results = [], []
    for version in versions:
        ops.append(define(*version))
        results.append(ops[-1](x.to("tpu")).cpu())
    assert_close(results, [x.view(2, 8, 128)[block] + torch.tensor(at) for block, at in versions])
    assert deferfuse.stats().compiles == 3
    with pytest.raises(RuntimeError, match="tests::edited has been defined again"):
        ops[0](x.to("tpu"))


@pytest.mark.long
def test_another_process_loads_the_executable_until_a_helper_is_edited(tmp_path):
    code = """
        import sys, torch
        from torch.tpu.pallas import jax_op
        assert "jax" not in sys.modules
        import jax, deferfuse
        from jax.experimental import pallas as pl
        def helper(x):
            return x * {factor}
        def kernel(source, target):
            target[...] = helper(source[...])
        @jax_op("tests::scaled")
        def scaled(x: jax.Array) -> jax.Array:
            return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        print(scaled(torch.ones(1).to("tpu")).item(), deferfuse.stats().compiles)
    """
    outputs = [
        finish(
            start_python(
                "\n" * lines + code.format(factor=factor),
                TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT=tmp_path,
                TORCH_TPU_TIER2_COMPILATION_CACHE="disabled",
            )
        ).output.strip()
        for lines, factor in enumerate([2, 2, 3])
    ]
    assert outputs == ["2.0 1", "2.0 0", "3.0 1"]


@pytest.mark.parametrize("name", ["add", "a::b::c", "a::", "a b::c", "aten::add", add_in_blocks])
def test_a_bad_name_raises_at_the_definition(name):
    with pytest.raises(ValueError, match="namespace::op"):
        jax_op(name)


def test_a_bad_signature_raises_at_the_definition():
    def bare(x) -> jax.Array: ...
    def no_result(x: jax.Array): ...
    def of_tensors(x: torch.Tensor) -> jax.Array: ...
    def gives_a_number(x: jax.Array) -> int: ...
    def starred(*arrays: jax.Array) -> jax.Array: ...
    def unknown(x: "Missing") -> jax.Array: ...  # noqa: F821

    for function, message in [
        (bare, "`x` of tests::bad needs an annotation"),
        (no_result, "annotation for its result"),
        (of_tensors, "must be jax.Array"),
        (gives_a_number, "must return jax.Array"),
        (starred, "fixed list of arguments"),
        (unknown, "Missing"),
        (3, "from a function"),
    ]:
        with pytest.raises(TypeError, match=message):
            jax_op("tests::bad", function)
    with pytest.raises(ValueError, match=r"arrays are at \[0, 1\]"):
        jax_op("tests::bad", add_in_blocks, donate_argnums=(2,))


def test_a_bad_call_raises_at_the_call(mode):
    @jax_op("tests::one_too_few")
    def one_too_few(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x

    x = on_device(16, 128)
    with pytest.raises(TypeError, match=r"tests::wave for \(float32\[16, 128\], float32\[3, 5\]\)"):
        wave(x, on_device(3, 5))
    with pytest.raises(ValueError, match="tests::add_donating"):
        add_donating(x, on_device(16))
    with pytest.raises(TypeError, match="annotated to return 2 arrays"):
        one_too_few(x)
    with pytest.raises(RuntimeError, match="same device"):
        add(x, x.cpu())
    with pytest.raises(RuntimeError, match="second"):
        add(x)
    assert deferfuse.stats().recorded_ops == 0
    assert_close(add(x, x).cpu(), x.cpu() * 2)
