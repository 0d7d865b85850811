"""A compiled graph is one node, and means what its ops mean."""

import re
import warnings

import pytest
import torch
from torch.nn import functional

import deferfuse
from deferfuse.frontends.dynamo import segments
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.journal import journal
from tests.compile.support import assert_is_one_node, compiled_on, cost_of
from tests.support import assert_matches_cpu, on_device, on_device_only, run_python, this_line


def layer(x, weight):
    return functional.gelu(x @ weight.t() * 0.5)[:, 1:].softmax(-1) + torch.ones_like(x[:, 1:])


def test_a_graph_is_one_node_with_no_planning(mode, monkeypatch):
    x, weight = on_device(3, 4), on_device(4, 4)
    function = compiled_on("tpu", layer)
    torch.testing.assert_close(function(x, weight).cpu(), layer(x.cpu(), weight.cpu()))
    monkeypatch.setattr(Recorder, "plan", None)
    assert_is_one_node(lambda: function(x, weight))


def test_it_fuses_with_its_neighbours_under_the_key_of_eager_code(fused):
    x, weight = on_device(3, 4), on_device(4, 4)
    function = compiled_on("tpu", layer)
    expected = (layer(x + 1, weight) * 2).cpu()
    deferfuse.reset_stats()
    result = function(x + 1, weight) * 2
    assert deferfuse.stats().pending_ops == 3
    assert "dot_general" in deferfuse.stablehlo(result)
    assert torch.equal(result.cpu(), expected)
    assert (deferfuse.stats().launches, deferfuse.stats().compiles) == (1, 0)


def test_precision_holds_at_each_call_and_plans_may_be_forgotten(fused):
    x, run = on_device(2, 2), compiled_on("tpu", lambda x: x @ x + 1)
    results = []
    for level in torch.tpu.Precision:
        with torch.tpu.precision(level):
            results.append(run(x))
            assert deferfuse.stablehlo(results[-1]) == deferfuse.stablehlo(x @ x + 1)
    assert len(set(map(deferfuse.stablehlo, results))) > 1
    Recorder.forget()
    torch.testing.assert_close(run(x).cpu(), results[-1].cpu())


def test_inputs_are_updated_and_outputs_share_memory(fused):
    def function(x, y, z):
        x.mul_(2)
        y[1:].add_(x[0])
        z.copy_(x)
        made = x + y
        return x.t(), made, made[1], made.view(torch.int32), y[:, 1], torch.empty_like(x).shape

    def program(device):
        x, whole, z = (torch.randn(shape).to(device) for shape in ((3, 4), (2, 3, 4), (3, 4)))
        run = compiled_on(device, function)
        results = [run(x, whole[index], z) for index in (1, 0)]
        for of_x, made, *_ in results:
            of_x.add_(1)
            made.zero_()
        return x, whole, z, results

    assert_matches_cpu(program)


def test_views_of_one_storage_may_move_without_another_capture(fused, monkeypatch):
    data = on_device(6, 9)
    function = compiled_on("tpu", lambda x, y: x[1:] * y[:-1])
    for row in range(6):
        arguments = data[row, :-1], data[5 - row, 1:]
        expected = arguments[0].cpu()[1:] * arguments[1].cpu()[:-1]
        torch.testing.assert_close(function(*arguments).cpu(), expected)
        monkeypatch.setattr(segments.Segment, "plan", None)


def test_an_update_in_place_reuses_the_buffer():
    def update(first, second):
        second.mul_(0.5).add_(first)
        first.add_(second.sin())

    first, second = on_device(64), on_device(64)
    compiled_on("tpu", update)(first, second)
    program = journal.builds[-1].program
    # The inputs are read as second, first, and their new values are made in that order.
    assert program.donations == {0: 0, 1: 1}
    assert len(program.outputs) == 2


def test_numbers_and_cpu_tensors_that_change_stay_inputs(monkeypatch):
    def function(x, rate, count, shift):
        count.add_(1)
        return x * (rate / count) + shift, count * 2

    x, count, run = on_device(5), torch.zeros(()), compiled_on("tpu", function, dynamic=True)
    for step in range(10, 16):
        rate = torch.tensor(0.01 * step)
        result, twice = run(x, rate, count, step)
        torch.testing.assert_close(result.cpu(), x.cpu() * (rate / (step - 9)) + step)
        assert twice == 2 * count == 2 * (step - 9)
        monkeypatch.setattr(segments.Segment, "plan", None)
    assert_is_one_node(lambda: run(x, rate, count, 9))


def test_constants_factories_and_listed_indices_need_no_second_launch():
    def function(x):
        scale = torch.tensor([1.0, 2.0], device=x.device) * torch.arange(2).to(x.device)
        return x[:, [0, -1]] * scale + torch.arange(3, 5, device=x.device) + x.new_zeros(2)

    x, run = on_device(3, 4), compiled_on("tpu", function)
    torch.testing.assert_close(run(x).cpu(), function(x.cpu()))
    assert_is_one_node(lambda: run(x))


def test_graph_breaks_and_reads(mode):
    def function(x):
        y = x.sin() + 1
        if y.sum() > 0:
            y = y * y.max().item()
        torch.tpu.synchronize()
        return y[y > 1] + x.cpu().sum().to(x.device)

    def program(device):
        return compiled_on(device, function, fullgraph=False)(torch.randn(6).to(device))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_matches_cpu(program)
    traced = [each().co_filename for each in torch._dynamo.convert_frame.input_codes.seen if each()]
    assert __file__ in traced and not [
        path for path in traced if "jax" in path or "runtime" in path
    ]


def test_a_fallback_splits_the_graph_and_is_counted_each_time():
    library = torch.library.Library("compile_tests", "FRAGMENT")
    library.define("only_on_cpu(Tensor x) -> Tensor")
    library.impl("only_on_cpu", torch.sin, "CPU")
    library.impl("only_on_cpu", torch.empty_like, "Meta")

    def function(x):
        return torch.ops.compile_tests.only_on_cpu(x * 2 + 1).abs() + 1

    x, run = on_device(3, 3), compiled_on("tpu", function)
    with pytest.warns(deferfuse.FallbackWarning, match="only_on_cpu at test_graphs.py"):
        torch.testing.assert_close(run(x).cpu(), function(x.cpu()))
    cost = cost_of(lambda: run(x))
    assert (cost.launches, cost.fallbacks) == (2, {"compile_tests::only_on_cpu": 1})


def test_sizes_that_depend_on_data_and_control_flow_in_the_graph():
    def function(x):
        chosen = x[x > 0] * 2
        total = chosen.sum() + chosen.shape[0]
        return chosen, torch.cond(total > 9, torch.sin, torch.cos, (x + 1,))

    def program(device):
        run = compiled_on(device, function)
        return [run(torch.tensor(each).to(device)) for each in ([1.0, -2, 3], [-1.0, -2, 0.5])]

    assert_matches_cpu(program)


def test_a_custom_op_runs_at_every_call():
    calls = []

    @torch.library.custom_op("compile_tests::noted", mutates_args=["total"])
    def noted(x: torch.Tensor, total: torch.Tensor) -> None:
        calls.append(x.device.type)
        total.add_(x)

    x, total = on_device(3), torch.zeros(3).to("tpu")
    run = compiled_on("tpu", lambda x, total: noted(x * 2, total))
    run(x, total)
    assert cost_of(lambda: run(x, total)).launches == 1
    assert calls == ["tpu"] * 2
    torch.testing.assert_close(total.cpu(), x.cpu() * 4)


def test_a_bad_index_names_its_op_and_line_and_spares_other_results():
    def function(table, indices):
        return functional.embedding(indices, table) + 1, table * 2

    line = this_line(-2)
    table, run = on_device(4, 2), compiled_on("tpu", function)
    rows, doubled = run(table, on_device_only(1, 4))
    with pytest.raises(IndexError, match=re.escape(f"embedding at {line} ")) as raised:
        rows.cpu()
    assert this_line(-1) in str(raised.value)
    torch.testing.assert_close(doubled.cpu(), table.cpu() * 2)
    rows, _ = run(table, torch.tensor([1, 3]).to("tpu"))
    torch.testing.assert_close(rows.cpu(), table.cpu()[[1, 3]] + 1)


def test_an_assertion_needs_no_read_and_fails_the_results():
    def function(labels):
        torch._assert_async(labels.sum() > 0, "no label is set")
        return functional.one_hot(labels, 3)

    line, run = this_line(-3), compiled_on("tpu", function)
    labels = torch.tensor([2, 0]).to("tpu")
    assert torch.equal(run(labels).cpu(), function(labels.cpu()))
    assert_is_one_node(lambda: run(labels))
    with pytest.raises(RuntimeError, match="no label is set"):
        run(torch.tensor([0, 0]).to("tpu"))
    result = run(on_device_only(0, 0))
    with pytest.raises(RuntimeError, match=f"assertion at {line} failed: no label is set"):
        result.cpu()
    if torch.__version__ >= "2.12":  # earlier, tracing drops this check on the CPU too
        with pytest.raises(RuntimeError, match="one_hot"):
            run(torch.tensor([3, 0]).to("tpu")).cpu()


def test_a_call_that_the_cpu_refuses_raises_its_error():
    with pytest.raises(RuntimeError, match="softmax"):
        compiled_on("tpu", lambda x: (x + 1).softmax(0))(torch.arange(3).to("tpu"))


def test_grouped_products_take_float32():
    def program(device):
        x, weights = (torch.randn(shape).to(device) for shape in ((8, 4), (2, 4, 4)))
        ends = torch.tensor([4, 8], dtype=torch.int32).to(device)
        return compiled_on(device, lambda *each: torch._grouped_mm(*each) + 1)(x, weights, ends)

    assert_matches_cpu(program)


def test_a_loop_over_a_graph_is_cut_alike_each_time(fused):
    def function(x, weight):
        for _ in range(16):
            x = x @ weight
        return x

    x, weight, run = on_device(2, 2), torch.eye(2).to("tpu"), compiled_on("tpu", function)
    y = x
    for _ in range(40):
        y = run(y, weight)
        assert deferfuse.stats().pending_ops <= 8
    assert torch.equal(y.cpu(), x.cpu())
    assert deferfuse.stats().launches == 5 and deferfuse.stats().compiles <= 2


def test_plain_torch_compile_and_inductors_settings():
    x = on_device(3)
    for settings in ({}, {"mode": "reduce-overhead"}, {"backend": "tpu", "mode": "max-autotune"}):
        run = torch.compile(lambda x: x.sin() * 2, **settings)
        torch.testing.assert_close(run(x).cpu(), x.cpu().sin() * 2)
        assert_is_one_node(lambda run=run: run(x))
    torch.compile(torch.sin, backend="tpu", options={"max_autotune": True})(x)
    with pytest.raises(RuntimeError, match="no option 'speed'"):
        torch.compile(lambda x: x + 1, backend="tpu", options={"speed": 11})(x)
    with pytest.raises(RuntimeError, match="not 'fastest'"):
        torch.compile(lambda x: x + 2, backend="tpu", mode="fastest")(x)


def test_the_backend_is_found_by_name_in_a_new_process():
    code = """
        import torch
        run = torch.compile(lambda: torch.arange(3, device="tpu") * 2, backend="tpu")
        print(run().tolist(), run().tolist())
    """
    assert run_python(code, DEFERFUSE_FAST_PATH=0).output == "[0, 2, 4] [0, 2, 4]\n"


def test_cpu_tensors_stay_on_the_cpu_and_a_block_defers_them():
    x, weight, run = torch.randn(3, 4), torch.randn(4, 4), torch.compile(layer, backend="tpu")
    assert torch.equal(run(x, weight), layer(x, weight))
    assert deferfuse.stats().recorded_ops == 0
    scale = compiled_on("tpu", lambda x, factor: x * factor + 1, fullgraph=False)
    scale(x.to("tpu"), torch.tensor(1.0))
    with deferfuse.defer_and_fuse():
        results = run(x, weight), scale(x.to("tpu"), weight.sum())
    torch.testing.assert_close(results[0], layer(x, weight))
    torch.testing.assert_close(results[1].cpu(), x * weight.sum() + 1)


def test_torchtpus_options():
    seen, x = [], torch.ones(3, device="tpu", requires_grad=True)
    options = {"async_compile": True, "bucket_size": 64, "debug_callback": seen.append}
    torch.compile(lambda x: x.sin().sum(), backend="tpu", options=options)(x).backward()
    [graphs] = seen
    assert "sin" in graphs.pre_autograd_fx_code[0] and "cos" in str(graphs)
    torch.testing.assert_close(x.grad.cpu(), torch.ones(3).cos())
    with pytest.raises(NotImplementedError, match=r"deferfuse\.stablehlo"):
        print(graphs.stablehlo_forward_text)
    with pytest.raises(Exception, match="num_dynamic_buckets must be from 1 to 8"):
        torch.compile(lambda x: x.cos(), backend="tpu", options={"num_dynamic_buckets": 9})(x)
