from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_mhc import retrofit
from hf_mhc.connections import Site
from hf_mhc.connections.history import HistoryConnection
from hf_mhc.manifolds import simplex
from hf_mhc.options import HistoryOptions
from tests.support import models
from tests.support.models import IDS, assert_near, assert_same, logits


def connection(**options):
    return HistoryConnection(Site(HistoryOptions(**options), width=8, position=9, eps=1e-6))


def step(mix, update, states):
    pending = mix(states)[1]
    return mix.write(pending, update), pending.weights


def test_the_next_state_follows_the_formula():
    mix, (update, *states) = connection(mixing_temperature=2.0, identity_floor=0.3), torch.randn(5, 2, 3, 8)
    mix.bias_res.data = torch.tensor([-3.0, 1.0, -4.0, 0.5])
    weights = simplex((mix.bias_res / 2 + torch.eye(4)[0]).flip(0), floor=0.3).flip(0)
    assert weights[0] == 0.3 and weights[2] == 0
    expected = torch.stack([update + sum(w * state for w, state in zip(weights, states, strict=True)), *states[:3]])
    assert_near(torch.stack(step(mix, update, tuple(states))[0]), expected, 1e-6)
    with torch.no_grad():
        assert_near(torch.stack(step(mix.eval(), update, tuple(states))[0]), expected, 1e-6)


def test_a_weight_leaves_zero_returns_to_it_and_leaves_again():
    mix, states = connection(), torch.randn(4, 200)
    optimizer = torch.optim.SGD(mix.parameters(), lr=0.05)

    def weight_after_fitting(wanted):
        for _ in range(300):
            new, weights = step(mix, torch.zeros(200), tuple(states))
            (new[0] - torch.tensor([1 - wanted, 0, wanted, 0]) @ states).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights[2].item()

    assert weight_after_fitting(0.4) == pytest.approx(0.4, abs=0.01)
    assert weight_after_fitting(-0.05) == 0
    assert weight_after_fitting(0.3) == pytest.approx(0.3, abs=0.01)


def test_away_from_zero_the_gradient_is_the_true_one():
    mix, states = connection(), torch.randn(4, 6)
    mix.bias_res.data = torch.tensor([-0.8, 0.1, 0.0, 0.05])
    exact = simplex((mix.bias_res + torch.eye(4)[0]).flip(0), floor=0.1).flip(0) @ states
    ours = step(mix, torch.zeros(6), tuple(states))[0][0]
    assert_near(*(torch.autograd.grad(each.square().sum(), mix.bias_res)[0] for each in (ours, exact)))


@torch.no_grad()
def test_at_inference_a_state_of_weight_zero_is_not_read():
    mix, states = connection().eval(), torch.randn(4, 6)
    mix.bias_res.data = torch.tensor([0.0, -1.0, 0.5, -1.0])
    states[[1, 3]] = torch.nan
    assert_near(step(mix, torch.zeros(6), tuple(states))[0][0], 0.75 * states[0] + 0.25 * states[2])


@pytest.mark.parametrize("temperature", [0.1, 0.7, 3, 50])
@pytest.mark.parametrize(("floor", "size"), [(0, 2), (0.1, 4), (0.3, 7), (1, 4), (0.1, 1)])
def test_the_start_is_exact_at_any_setting(temperature, floor, size):
    options = {"mixing_temperature": temperature, "identity_floor": floor, "history_size": size}
    assert_same(logits(retrofit(models.plain(), connection="history", **options)), logits(models.plain()))


@pytest.mark.parametrize("is_training", [True, False])
def test_hidden_states_are_the_latest(is_training):
    expected = models.plain()(IDS, output_hidden_states=True).hidden_states
    model = retrofit(models.plain(), connection="history").train(is_training)
    assert_same(model(IDS, output_hidden_states=True).hidden_states, expected)


def test_no_state_passes_between_calls_or_threads():
    model, batches = models.moved(connection="history"), [IDS[:, :length] for length in range(1, 13)] * 4
    expected = [logits(models.moved(connection="history"), batch) for batch in batches[:12]] * 4
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(lambda batch: logits(model, batch), batches), expected, strict=True):
            assert_near(actual, wanted, 1e-6)
