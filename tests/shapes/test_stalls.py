"""Programs that must come to an end of compiling, and not at the price of vast launches."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

import deferfuse
from deferfuse.backends.pjrt import client
from deferfuse.runtime.journal import journal
from deferfuse.shapes.padded import strided
from deferfuse.shapes.size_models import Padding
from tests.support import assert_matches_cpu, this_line

pytestmark = pytest.mark.usefixtures("fused")


def compiles_of(program, arguments, **tolerances):
    """For each call, which is compared with the CPU's."""
    counts = []
    for each in arguments:
        deferfuse.reset_stats()
        assert_matches_cpu(lambda device: program(device, each), strides=False, **tolerances)  # noqa: B023
        counts.append(deferfuse.stats().compiles)
    return counts


def noted(names, function, *arguments):
    names.append(function.__name__)
    return function(*arguments)


def ran_in_pieces():
    return "in pieces" in str(deferfuse.explain())


@pytest.mark.smoke
@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.long)])
def test_t5_is_bounded_at_its_second_prompt(beams):
    sizes = {"d_model": 24, "d_kv": 12, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()

    def program(device, length):
        mask = (torch.arange(length) < torch.tensor([[length - 3], [length], [length]])).long()
        ids = torch.randint(2, 99, (3, length))
        options = {"num_beams": beams, "max_new_tokens": 9, "min_new_tokens": 9}
        return model.to(device).generate(ids.to(device), attention_mask=mask.to(device), **options)

    assert compiles_of(program, (25, 22, 27, 19))[2:] == [0, 0] and not ran_in_pieces()


def test_clips_of_any_length_share_their_transforms():
    def program(device, length):
        window, clip = torch.hann_window(32).to(device), torch.randn(2, length).to(device)
        spectrum = torch.stft(clip, 32, 8, window=window, return_complex=True)
        return torch.istft(spectrum * 0.5, 32, 8, window=window).tanh()

    lengths = (601, 707, 811, 653, 749, 697, 775, 623)
    assert compiles_of(program, lengths)[-2:] == [0, 0]


def test_gradients_for_each_sample_of_any_batch():
    def loss(weight, image):
        return F.conv2d(image[None], weight, padding=1).tanh().mean()

    def program(device, count):
        weight, images = torch.randn(4, 3, 3, 3).to(device), torch.randn(count, 3, 8, 8).to(device)
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))(weight, images)
        return torch.func.vmap(loss)(gradients, images) + gradients.sum((1, 2, 3, 4))

    assert compiles_of(program, (9, 11, 13, 10, 15))[-2:] == [0, 0]


@pytest.mark.parametrize("writes", [False, True])
def test_a_stride_that_changes_does_not_multiply_the_padding(writes, monkeypatch):
    def program(device, step):
        x = torch.randn(840).to(device)
        # The window's frame is (840 / step, step), whose sizes are bounded one by one.
        if writes:
            x[1::step] = 5
        return x[1::step] * 2, x

    gathers = []
    for name in ("read", "write"):
        original = getattr(strided, name)
        monkeypatch.setattr(strided, name, partial(noted, gathers, original))
    assert compiles_of(program, (3, 140, 7, 280, 5, 21, 168, 60, 35))[-2:] == [0, 0]
    assert set(gathers) == ({"read", "write"} if writes else {"read"})


def test_a_large_launch_is_padded_to_at_most_four_times_its_bytes(monkeypatch):
    ratios, note_launch = [], Padding.note_launch

    def note(padding):
        [padded], [exact] = padding.program.inputs.values(), padding.exact.inputs.values()
        ratios.append(padded.nbytes / exact.nbytes)
        return note_launch(padding)

    monkeypatch.setattr(Padding, "note_launch", note)
    for size in (129, 131, 133, 135, 137):
        cube = torch.rand(size, size, size)
        torch.testing.assert_close((cube.to("tpu") * 2).mean().cpu(), (cube * 2).mean())
    assert len(ratios) == 3 and max(ratios) <= 4


def test_a_sampler_compiles_nothing_for_another_count_of_steps():
    layers = (each for _ in range(14) for each in (torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)))
    model = torch.nn.Sequential(*layers, torch.nn.Tanh()).requires_grad_(False)

    def program(device, steps):
        x, moved = torch.randn(4, 8).to(device), model.to(device)
        for left in reversed(range(steps)):
            x = 0.5 * x - 0.01 * moved(x)
            x = x + 0.01 * left if left else x
        return x

    assert compiles_of(program, (25, 25, 20, 30, 12, 7, 41))[2:] == [0] * 5


def test_a_loop_over_shrinking_slices_waits_for_no_large_compile():
    def program(device):
        x, y = torch.randn(400).to(device), torch.randn(400).to(device)
        pairs = [((x[at] < x[at + 1 :]) & (y[at] < y[at + 1 :])).sum() for at in range(400)]
        return torch.stack(pairs)

    assert_matches_cpu(program)
    assert ran_in_pieces() and deferfuse.stats().compiles <= 16
    assert all(len(each.program.nodes) == 1 for each in journal.builds)


def test_such_a_loop_is_compiled_whole_once_that_has_paid(monkeypatch):
    monkeypatch.setattr(client.planning_backend(), "compile_seconds", (0, 1e-3, 0))
    x, launches = torch.randn(60).to("tpu"), []
    for _ in range(12):
        deferfuse.reset_stats()
        sums = [x[at:].sum() for at in range(50)]
        torch.tpu.synchronize()
        launches.append(deferfuse.stats().launches)
    torch.testing.assert_close(torch.stack(sums).cpu(), x.cpu().flip(0).cumsum(0).flip(0)[:50])
    assert launches[0] == 50 and launches[-1] == 1


@pytest.mark.parametrize("count", [250, pytest.param(2000, marks=pytest.mark.long)])
def test_a_loop_along_a_sequence_compiles_its_body_and_not_its_rounds(count):
    def program(device):
        table, ids = torch.randn(50, 8).to(device).requires_grad_(), torch.randint(50, (count, 4))
        state = torch.zeros(4, 8, device=device)
        for step in ids.to(device):
            state = (table[step] + state).tanh()
        return torch.autograd.grad(state.sum(), table)

    assert_matches_cpu(program)
    assert sum(len(each.program.nodes) for each in journal.builds) <= 50


@pytest.fixture
def costly_repeats(monkeypatch):
    monkeypatch.setattr(client.planning_backend(), "compile_seconds", (0, 0.05, 0.05))
    monkeypatch.setattr(client.planning_backend(), "piece_seconds", 0.05 / 18)


def test_alike_layers_share_executables_until_the_whole_has_paid(costly_repeats):
    layers = (each for _ in range(40) for each in (torch.nn.Linear(6, 6), torch.nn.LayerNorm(6)))
    model, launches = torch.nn.Sequential(*layers), []

    def program(device):
        loss = model.to(device)(torch.randn(3, 6).to(device)).square().mean()
        return loss, torch.autograd.grad(loss, model[-2].weight)

    x = torch.randn(3, 6).to("tpu")
    assert_matches_cpu(program)
    for _ in range(20):
        deferfuse.reset_stats()
        model.to("tpu")(x).sum().backward()
        torch.tpu.synchronize()
        model.zero_grad()
        launches.append((deferfuse.stats().launches, deferfuse.stats().compiles))
    assert launches[0][0] >= 40 and launches[0][1] <= 8 and launches[-1] == (1, 0)


def test_alike_parameters_share_an_executable(costly_repeats):
    def program(device):
        weights = [torch.randn(3, 5).to(device).requires_grad_() for _ in range(60)]
        for each in weights:
            each.grad = torch.randn(3, 5).to(device)
        torch.optim.AdamW(weights).step()
        return weights

    assert_matches_cpu(program)
    assert "layer by layer" in str(deferfuse.explain()) and deferfuse.stats().compiles <= 2


def tiny_bert(is_masked):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes, **dropout)
    model = transformers.BertModel(config, add_pooling_layer=False).to("tpu")

    def embed(batch, length):
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None] % 2).long()
        mask = mask.to("tpu") if is_masked else None  # which the model reads
        return model(torch.randint(99, (batch, length)).to("tpu"), mask)[0].mean(1)

    return model, embed


def test_a_training_step_on_a_tokenizers_lengths_is_compiled_once():
    model, embed = tiny_bert(is_masked=False)
    for length in (43, 51, 37, 59, 45):
        embed(4, length).square().sum().backward()
        torch.tpu.synchronize()
        model.zero_grad()
    assert deferfuse.stats().compiles == 1


@pytest.mark.long
def test_the_compiles_of_encoding_are_not_charged_to_training():
    model, embed = tiny_bert(is_masked=True)
    for length in (241, 38, 30, 21, 179, 35, 19):
        with torch.no_grad():
            embed(16, length).cpu()
    optimizer, chance = torch.optim.AdamW(model.parameters()), random.Random(0)
    deferfuse.reset_stats()
    for _ in range(10):
        scores = embed(8, chance.randint(9, 14)) @ embed(8, chance.randint(33, 42)).T
        scores.logsumexp(1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.tpu.synchronize()
    assert deferfuse.stats().compiles <= 12 and not ran_in_pieces()


def test_running_in_pieces_for_long_warns_once_with_the_op_to_blame():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for length in range(41, 91):
            torch.fft.rfft(torch.randn(length).to("tpu").cosh()).abs().sum().item()
    messages = [str(each.message) for each in caught if "in small pieces" in str(each.message)]
    assert len(messages) == 1 and this_line(-2) in messages[0]
    assert "Pad or bucket" in messages[0] and "_fft_r2c" in messages[0]


def test_a_block_gives_that_warning_at_its_end():
    ops, chance = (torch.sin, torch.cos, torch.tanh, torch.neg, torch.abs), random.Random(0)
    with pytest.warns(deferfuse.RecompileWarning, match="small pieces.*ran in place of"):
        for _ in range(45):
            x = torch.ones(8)
            with deferfuse.defer_and_fuse():
                for op in chance.choices(ops, k=9):
                    x = op(x)
