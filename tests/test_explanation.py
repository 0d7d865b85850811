import warnings
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest
import torch

import deferfuse
from deferfuse.graph.cuts import Reason
from deferfuse.runtime.journal import journal
from tests.support import on_device, this_line

pytestmark = pytest.mark.usefixtures("fused")

MODEL_LINE = this_line(4)


def model(x, dim=0):
    return x.atan().cumsum(dim).sum()


@torch.library.custom_op("explanation::only_on_cpu", mutates_args=(), device_types="cpu")
def only_on_cpu(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_a_recompile_is_blamed_on_the_dimension_and_the_line():
    for length in (128, 131):
        model(on_device(2, length)).item()
    text = str(deferfuse.explain())
    assert f"dimension 1 went from 128 to 131 at {MODEL_LINE}" in text
    assert f"{this_line(-3)}: 2 x the host read a value" in text


def test_other_differences_are_named():
    x = on_device(5, 5)
    model(x, 0).item()
    model(x, 1).item()
    assert "an argument went from 0 to 1" in journal.builds[-1].cause.text
    model(x.cpu().double().to("tpu"), 1).item()
    assert "a dtype went from float32 to float64" in journal.builds[-1].cause.text
    model(x, 1).neg().item()
    assert "3 ops became 4" in journal.builds[-1].cause.text


@deferfuse.exact_shapes()
def cause_of_last(program, *choices):
    journal._earlier.clear()
    for choice in choices:
        results = program(choice)
        torch.tpu.synchronize()
    del results
    return journal.builds[-1].cause


def _update(count):
    weights = [on_device(size).requires_grad_() for size in (61, 62, 63)]
    for weight in weights[:count]:
        weight.grad = on_device(*weight.shape)
    torch.optim.SGD(weights, 0.1, foreach=True).step()
    return weights


def _layers(widths):
    return [on_device(width).sinh() for width in widths]


def _rewired(is_skipped):
    first = on_device(67).sinh()
    second = first.cosh()
    return second, (first if is_skipped else second).tanh()


def _in_layout(is_transposed):
    x = on_device(7, 7)
    return (x.T if is_transposed else x).sinh().cumsum(0)


@pytest.mark.parametrize(
    ("program", "choices", "words"),
    [
        (_update, (3, 2), "another set of gradients: 2 tensors, not 3"),
        (_layers, ((71, 72, 73), (71, 72), (71, 73)), "another path through the code: a layer"),
        (lambda op: op(on_device(59).sinh()).cosh(), (torch.tan, torch.sin), "sin ran in place of"),
        (_rewired, (False, True), "op 0, sinh, in place of the result of op 1, cosh"),
        (_in_layout, (False, True), "the strides went from (7, 1) to (1, 7)"),
        (lambda start: on_device(53)[start : start + 5].sinh(), (1, 2), "a slice's offset moved"),
        (lambda axis: on_device(3, 3, 3).flip(axis), (1, 2), "an argument went from 1 to 2"),
        (lambda count: torch.stack([on_device(49)] * count), (2, 3), "2 tensors became 3"),
    ],
)
def test_no_size_is_blamed_when_none_changed(program, choices, words):
    cause = cause_of_last(program, *choices)
    assert words in cause.text and "Pad or bucket" not in (cause.cure or "")


def test_another_thread_is_named():
    def step(dim):
        with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
            model(on_device(2, 37), dim).item()

    step(0)
    with ThreadPoolExecutor(1, "loader") as thread:
        thread.submit(step, 1).result()
    assert "on another thread, loader" in journal.builds[-1].cause.text


@deferfuse.exact_shapes()
def test_the_user_is_named_beside_the_library_and_its_package():
    library = {}
    source = "def inner(x):\n    return x.acosh().sum().item()\ndef outer(x):\n    inner(x)"
    exec(compile(source, "/env/lib/site-packages/zoo/models/net.py", "exec"), library)
    with pytest.warns(deferfuse.RecompileWarning) as caught:
        for length in range(300, 310):
            library["outer"](on_device(length))
    line = f"{this_line(-1)} (zoo, net.py:2)"
    assert str(caught[0].message).startswith(f"{line} has caused")
    assert f"{line}: 10 x the host read a value" in str(deferfuse.explain())


def test_a_fallback_is_counted_warned_of_once_and_explained():
    x = on_device(3)
    with pytest.warns(deferfuse.FallbackWarning, match="only_on_cpu") as caught:
        results, line = [only_on_cpu(x * 2) for _ in range(3)], this_line()
    torch.testing.assert_close(results[2].cpu(), x.cpu() * 2 + 1)
    assert len(caught) == 1
    assert deferfuse.stats().fallbacks == {"explanation::only_on_cpu": 3}
    assert f"{line}: 3 x explanation::only_on_cpu" in str(deferfuse.explain())


@deferfuse.exact_shapes()
def test_repeated_recompiles_warn_once_with_the_cure():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for length in range(200, 220):
            on_device(length).asinh().sum().item()
    (warning,) = [each for each in caught if each.category is deferfuse.RecompileWarning]
    assert this_line(-2) in str(warning.message) and "Pad or bucket" in str(warning.message)


def test_no_recompile_allows_hits_and_loses_nothing():
    model(on_device(3, 41)).item()
    with deferfuse.no_recompile():
        model(on_device(3, 41)).item()
        x = on_device(3, 43)
        result = model(x)
        with pytest.raises(deferfuse.RecompileError, match="dimension 1 went from 41 to 43"):
            result.item()
    torch.testing.assert_close(result.cpu(), model(x.cpu()), rtol=1e-5, atol=1e-4)
    assert deferfuse.stats().compiles == 2


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_draws_each_role_loads_nothing_and_keeps_text_as_text(tmp_path):
    name = "<script>alert(1)<.py"
    source = "x.sinh(); x.add_(other.cosh().neg()); x.cpu()"
    exec(compile(source, name, "exec"), {"x": on_device(47), "other": on_device(47)})
    deferfuse.explain().save(tmp_path / "page.html")
    page = Elements((tmp_path / "page.html").read_text())
    roles = {attributes["class"] for tag, attributes in page.found if tag == "g"}
    assert roles == {"input", "donated", "op", "live", "dead"}
    assert name in page.text and "stablehlo.add" in page.text
    assert not any(
        tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in page.found
    )


def test_every_reason_for_a_cut_has_its_words():
    for reason in Reason:
        journal.note_cut(reason)
        assert reason.description in str(deferfuse.explain())


def test_the_page_draws_padded_and_compiled_graphs(tmp_path):
    compiled = torch.compile(lambda x: x.sin().sum(0), backend="tpu", dynamic=True)
    for length in (9, 11, 13):
        result = compiled(on_device(length, 3)).neg()
        torch.tpu.Event(enable_timing=True).record()
        result.cpu()
    deferfuse.explain().save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "padded to serve sizes" in page and "an event was timed" in page


def test_an_op_is_compared_with_its_out_form(fused):
    x, out = on_device(2, 13), on_device(2, 13)
    first = torch.mul(x, 2, out=out).erf().cpu()
    second = (x * 2).erf().cpu()
    torch.testing.assert_close([first, second], [(x.cpu() * 2).erf()] * 2)
