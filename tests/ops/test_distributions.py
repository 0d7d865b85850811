"""Each distribution against SciPy's, with fixed seeds, and what draws refuse."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

import deferfuse
from tests.support import assert_matches_cpu

COUNT = 100_000
# A sound generator fails one seed in ten thousand; at this count, a 1% distortion fails them all.
SIGNIFICANCE = 1e-4


@pytest.fixture(autouse=True)
def no_fallback(fused):
    yield
    assert not deferfuse.stats().fallbacks


def blank(dtype=torch.float32):
    return torch.empty(COUNT, dtype=dtype, device="tpu")


def filled(value, dtype=torch.float32):
    return torch.tensor(value, dtype=dtype).expand(COUNT, *np.shape(value)).contiguous().to("tpu")


def numbers(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_continuous(sample, distribution):
    assert stats.kstest(numbers(sample), distribution.cdf).pvalue > SIGNIFICANCE


def assert_discrete(sample, distribution):
    sample = numbers(sample)
    assert np.all(sample == np.floor(sample))
    assert np.all(distribution.pmf(sample) > 1e-10)
    edges = np.unique(distribution.ppf(np.linspace(0.001, 0.999, 60)))
    edges = edges[distribution.sf(edges) > 0]
    observed = np.bincount(np.searchsorted(edges, sample), minlength=len(edges) + 1)
    expected = np.diff([0, *distribution.cdf(edges), 1]) * len(sample)
    assert stats.chisquare(observed, expected).pvalue > SIGNIFICANCE


CONTINUOUS = {
    "uniform": (lambda: blank().uniform_(-2, 5), stats.uniform(-2, 7)),
    "uniform64": (lambda: blank(torch.float64).uniform_(), stats.uniform()),
    "normal": (lambda: blank().normal_(3, 0.5), stats.norm(3, 0.5)),
    "normal64": (lambda: blank(torch.float64).normal_(), stats.norm()),
    "normal_of_tensors": (lambda: torch.normal(filled(-1), filled(2)), stats.norm(-1, 2)),
    "normal_of_means": (lambda: torch.normal(filled(-1), 2), stats.norm(-1, 2)),
    "normal_of_deviations": (lambda: torch.normal(-1, filled(2)), stats.norm(-1, 2)),
    "complex_normal": (lambda: blank(torch.complex64).normal_().abs().square(), stats.expon()),
    "log_normal": (lambda: blank().log_normal_(1, 0.5), stats.lognorm(0.5, scale=math.e)),
    "exponential": (lambda: blank().exponential_(4), stats.expon(scale=0.25)),
    "cauchy": (lambda: blank().cauchy_(1, 2), stats.cauchy(1, 2)),
    "rrelu": (lambda: functional.rrelu(filled(-1), 0.1, 0.4, True), stats.uniform(-0.4, 0.3)),
    "wide_floats": (lambda: blank().random_(0, 2**40), stats.uniform(0, 2**40)),
    "all_int64": (
        lambda: blank(torch.int64).random_(-(2**63), None),
        stats.uniform(-(2.0**63), 2.0**64),
    ),
    # A 32-bit remainder would make the lower third of this range twice as likely.
    "most_int32": (
        lambda: blank(torch.int32).random_(-(2**30), 2**31),
        stats.uniform(-(2**30), 3 * 2**30),
    ),
}
DISCRETE = {
    "bernoulli": (lambda: blank(torch.bool).bernoulli_(0.2), stats.bernoulli(0.2)),
    "bernoulli_of_tensor": (lambda: torch.bernoulli(filled(0.7)), stats.bernoulli(0.7)),
    "bernoulli_bfloat16": (lambda: blank(torch.bfloat16).bernoulli_(0.999), stats.bernoulli(0.999)),
    "dropout": (lambda: functional.dropout(filled(1), 0.1) == 0, stats.bernoulli(0.1)),
    "geometric": (lambda: blank().geometric_(0.2), stats.geom(0.2)),
    "randint": (lambda: torch.randint(-3, 10, (COUNT,), device="tpu"), stats.randint(-3, 10)),
    "whole_floats": (lambda: blank().random_(-3, 10), stats.randint(-3, 10)),
    "all_uint8": (lambda: blank(torch.uint8).random_(), stats.randint(0, 256)),
    "all_bool": (lambda: blank(torch.bool).random_(), stats.randint(0, 2)),
    "all_bfloat16": (lambda: blank(torch.bfloat16).random_(), stats.randint(0, 257)),
}


@pytest.mark.filterwarnings("ignore:to - 1 is out of bounds")
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name):
    draw, distribution = CONTINUOUS[name]
    assert_continuous(draw(), distribution)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(name):
    draw, distribution = DISCRETE[name]
    assert_discrete(draw(), distribution)


@pytest.mark.parametrize("concentration", [0.1, 1, 3.5, 1e6])
def test_gamma(concentration):
    assert_continuous(torch._standard_gamma(filled(concentration)), stats.gamma(concentration))


def test_dirichlet():
    shares = torch._sample_dirichlet(filled([0.3, 2, 5])).cpu()
    torch.testing.assert_close(shares.sum(-1), torch.ones(COUNT))
    assert_continuous(shares[:, 0], stats.beta(0.3, 7))
    assert_continuous(shares[:, 2], stats.beta(5, 2.3))
    # Every gamma variate here underflows in float32, and still one share must win.
    sparse = torch._sample_dirichlet(filled([1e-4, 1e-4, 2e-4])).cpu()
    assert sparse.min() > 0
    assert sparse.max() < 1
    assert_discrete(sparse[:, 2] > 0.5, stats.bernoulli(0.5))


@pytest.mark.parametrize("rate", [0.2, 9.9, 10, 70, 1e6])
def test_poisson(rate):
    assert_discrete(torch.poisson(filled(rate)), stats.poisson(rate))


@pytest.mark.parametrize(
    ("trials", "chance"), [(1, 0.3), (19, 0.5), (20, 0.5), (200, 0.9), (10**6, 5e-6), (10**6, 0.25)]
)
def test_binomial(trials, chance):
    assert_discrete(torch.binomial(filled(trials), filled(chance)), stats.binom(trials, chance))


def test_counts_that_leave_nothing_to_chance():
    def program(device):
        trials = torch.tensor([0.0, 50, 50, -1, 5]).to(device)
        chances = torch.tensor([0.5, 0, 1, 0.5, 2]).to(device)
        return torch.binomial(trials, chances), torch.poisson(torch.zeros(3).to(device))

    assert_matches_cpu(program)


def test_neighbours_and_successive_draws_are_unrelated():
    first, second = numbers(blank().uniform_()), numbers(blank().uniform_())
    torch.manual_seed(1)
    pairs = [(first, second), (first, numbers(blank().uniform_()))]
    pairs += [(first[:-lag], first[lag:]) for lag in (1, 2, 256, 2**16)]
    for pair in pairs:
        cells = np.histogram2d(*pair, bins=16, range=[(0, 1), (0, 1)])[0]
        assert stats.chisquare(cells.ravel()).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_float_never_rounds_up_to_the_bound(dtype):
    sample = numbers(blank(dtype).uniform_())
    assert 0 <= sample.min() < sample.max() < 1
    assert sample.mean() == pytest.approx(0.5, abs=0.005)


def test_permutations():
    orders = Counter(tuple(torch.randperm(3, device="tpu").tolist()) for _ in range(600))
    assert set(orders) == set(itertools.permutations(range(3)))
    assert stats.chisquare(list(orders.values())).pvalue > SIGNIFICANCE
    assert sorted(torch.randperm(5000, device="tpu").tolist()) == list(range(5000))


def test_multinomial():
    weights = [0, 1, 0, 2, 5, 0]
    first = stats.rv_discrete(values=([1, 3, 4], [1 / 8, 2 / 8, 5 / 8]))
    assert_discrete(torch.multinomial(filled(weights), 1)[:, 0], first)
    assert_discrete(torch.multinomial(filled(weights)[0], COUNT, replacement=True), first)
    chosen = torch.multinomial(filled(weights), 2).cpu()
    assert (chosen[:, 0] != chosen[:, 1]).all()
    assert_discrete(chosen[:, 0], first)
    assert_discrete(
        chosen[chosen[:, 0] == 4, 1], stats.rv_discrete(values=([1, 3], [1 / 3, 2 / 3]))
    )


def test_dropout_scales_what_it_keeps_and_so_does_its_gradient():
    source = torch.linspace(1, 2, 64).to("tpu").requires_grad_()
    output = functional.dropout(source, 0.25)
    output.backward(torch.ones(64).to("tpu"))
    factors = (output.cpu() != 0) / 0.75
    torch.testing.assert_close(output.cpu(), source.cpu() * factors)
    torch.testing.assert_close(source.grad.cpu(), factors)


@pytest.mark.parametrize(("chance", "train"), [(0.0, True), (1.0, True), (0.5, False)])
def test_dropout_that_leaves_nothing_to_chance(chance, train):
    source = torch.tensor([1, -2, math.nan, math.inf])
    assert_matches_cpu(lambda device: torch.native_dropout(source.to(device), chance, train))


def test_rrelu_keeps_its_slopes_for_the_gradient():
    source = torch.linspace(-1, 1, 8).to("tpu").requires_grad_()
    output = functional.rrelu(source, training=True)
    output.backward(torch.ones(8).to("tpu"))
    torch.testing.assert_close(source.grad * source, output)
    assert_matches_cpu(lambda device: functional.rrelu_(torch.linspace(-1, 1, 8).to(device)))


def implicit_slope(distribution, parameter, sample):
    """How a sample moves with the parameter when its quantile is held."""
    step = parameter * 1e-5
    rise = distribution(parameter + step).cdf(sample) - distribution(parameter - step).cdf(sample)
    return -rise / (2 * step) / distribution(parameter).pdf(sample)


# The CPU's own gradients are approximations that are off in the third digit, so SciPy is the truth.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-6)])
def test_reparameterized_gradients(dtype, tolerance):
    own, rest, quantile = np.meshgrid([0.3, 1, 7, 500], [0.8, 4, 300], [0.02, 0.4, 0.6, 0.97])

    def on_device(*arrays):
        return [torch.tensor(each, dtype=dtype).to("tpu") for each in arrays]

    sample = stats.gamma(own).ppf(quantile)
    gradient = torch._standard_gamma_grad(*on_device(own, sample))
    expected = implicit_slope(stats.gamma, own, sample)
    np.testing.assert_allclose(numbers(gradient), expected, rtol=tolerance)

    share = numbers(*on_device(stats.beta(own, rest).ppf(quantile)))
    gradient = torch._dirichlet_grad(*on_device(share, own, own + rest))
    expected = implicit_slope(lambda each: stats.beta(each, rest), own, share) / (1 - share)
    np.testing.assert_allclose(numbers(gradient), expected, rtol=tolerance)


BAD_VALUES = {
    "bernoulli": (torch.bernoulli, [0.5, 1.5]),
    "bernoulli_nan": (torch.bernoulli, [0.5, math.nan]),
    "normal": (lambda bad: torch.normal(0.0, bad), [1, -1]),
    "poisson": (torch.poisson, [1, -1]),
    "multinomial_negative": (lambda bad: torch.multinomial(bad, 1), [1, -1]),
    "multinomial_infinite": (lambda bad: torch.multinomial(bad, 1), [1, math.inf]),
    "multinomial_zeros": (lambda bad: torch.multinomial(bad, 1), [0, 0]),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_parameter_out_of_range_raises_and_names_the_op(name):
    draw, values = BAD_VALUES[name]
    bad = torch.tensor(values, dtype=torch.float32)
    with pytest.raises(RuntimeError):
        draw(bad)
    with pytest.raises(RuntimeError, match=name.partition("_")[0]):
        draw(bad.to("tpu")).cpu()


@pytest.mark.parametrize(
    ("method", "good", "bad"),
    [
        ("bernoulli_", (0.7,), (1.2,)),
        ("normal_", (0, 0.3), (0, -0.3)),
        ("uniform_", (10, 20), (20, 10)),
        ("random_", (10, 20), (20, 10)),
        ("exponential_", (0.1,), (0,)),
        ("geometric_", (0.9,), (1,)),
    ],
)
def test_a_bad_number_raises_after_a_good_one(method, good, bad):
    getattr(blank(), method)(*good).cpu()
    with pytest.raises(RuntimeError):
        getattr(blank(), method)(*bad).cpu()


def test_a_dropout_mask_is_kept_from_being_drawn_again_in_each_kernel():
    text = deferfuse.stablehlo(functional.dropout(torch.ones(64).to("tpu"), 0.25))
    is_cpu = torch.tpu.get_device_properties().platform == "cpu"
    assert ("optimization_barrier" in text) == is_cpu
