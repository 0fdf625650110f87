"""Each of the connections' rates is one increasing function of the optimizer's, by every route."""

import copy
import logging
import pickle
import warnings

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Trainer

import hf_mhc
from hf_mhc.connections.base import roles_of
from tests.support import families, models, training
from tests.support.features import trl_trainer


def rates_by_role(optimizer, model):
    """Return the rates of each role, in increasing order."""
    roles, found = roles_of(model), {}
    for group in optimizer.param_groups:
        for parameter in roles.keys() & set(group["params"]):
            found.setdefault(roles[parameter].name, set()).add(group["lr"])
    return {name: sorted(rates) for name, rates in found.items()}


def assert_rates(optimizer, model, **expected):
    assert rates_by_role(optimizer, model) == {name: [pytest.approx(rate)] for name, rate in expected.items()}


def with_own_arguments(model, folder, lr, chosen):
    args = training.trainer(model, folder, learning_rate=0.7).args
    trainer = Trainer(model, args, optimizer_cls_and_kwargs=(torch.optim.AdamW, {"lr": lr}))
    return hf_mhc.prepare_trainer(trainer, chosen).create_optimizer()


def with_trainer(model, folder, lr, chosen):
    trainer = training.trainer(model, folder, learning_rate=lr)
    return (hf_mhc.prepare_trainer(trainer, chosen) if chosen else trainer).create_optimizer()


ROUTES = {
    "Trainer": with_trainer,
    "optimizer_cls_and_kwargs": with_own_arguments,
    "muon": lambda model, _, lr, chosen: hf_mhc.muon(model, lr, connection_lr=chosen),
    "groups": lambda model, _, lr, chosen: torch.optim.AdamW(hf_mhc.param_groups(model, 0.1, chosen), lr),
    "groups with lr": lambda model, _, lr, chosen: torch.optim.AdamW(hf_mhc.param_groups(model, 0.1, chosen, lr), lr),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("lr", "share"), [(0.0, 0), (1e-6, 0.05), (1e-5, 0.5), (2e-5, 1), (8e-3, 1)])
def test_every_route_gives_the_same_rates(route, lr, share, tmp_path):
    model = models.moved(boundary="learned")
    usual = {"phi": share * 1e-3, "bias": share * 3e-3, "alpha": share * 1e-3, "boundary": lr}
    assert_rates(ROUTES[route](model, tmp_path, lr, None), model, **usual)
    assert_rates(ROUTES[route](model, tmp_path, lr, {"bias": 0.5}), model, **usual | {"bias": 0.5})
    if route != "groups":
        fast = {"phi": 0.5 * lr, "bias": 3.75 * lr, "alpha": 1.25 * lr, "boundary": lr}
        assert_rates(ROUTES[route](model, tmp_path, lr, "pretraining"), model, **fast)

    on_frozen_base = {"boundary": share * 2e-5}
    adapted = hf_mhc.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=64, target_modules="all-linear"))
    assert_rates(ROUTES[route](adapted, tmp_path, lr, None), adapted, **usual | on_frozen_base)
    alone = {"phi": share * 3e-3, "bias": share * 3e-2, "alpha": share * 1e-2}
    assert_rates(ROUTES[route](models.freeze_base(model), tmp_path, lr, None), model, **alone | on_frozen_base)


class Part(hf_mhc.ConnectionModule):
    def start(self):
        return {"first": torch.zeros(2), "second": torch.zeros(2)}


RATES = st.floats(1e-9, 1.0)


@given(
    st.builds(hf_mhc.Role, st.just("own"), st.none() | RATES, st.none() | RATES, st.booleans(), st.floats(0.1, 2)),
    st.lists(st.floats(-9, 0).map(lambda power: 10**power), min_size=2, max_size=2).map(sorted),
    st.booleans(),
)
def test_the_rate_of_any_role_rises_from_zero_and_is_proportional_at_first(role, pair, is_frozen):
    part = Part(hf_mhc.Site(None, 2, 0, 1e-6))
    part.roles = {"first": role}
    model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(not is_frozen), part)

    def rates(lr):
        told, untold = (torch.optim.SGD(hf_mhc.param_groups(model, lr=given), lr) for given in (lr, None))
        assert rates_by_role(told, model) == rates_by_role(untold, model)
        return [rate for [rate] in map(rates_by_role(told, model).get, ("own", "second"))]

    low, high = pair
    assert rates(0.0) == [0, 0]
    assert all(0 < slow <= fast for slow, fast in zip(rates(low), rates(high), strict=True))
    assert rates(low * 1e-5) == pytest.approx([low * rate for rate in rates(1e-5)], rel=1e-9, abs=0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_from_a_config_gets_the_rates_of_a_loaded_one(route, moved_folder, tmp_path):
    built = hf_mhc.MHCForCausalLM(hf_mhc.MHCConfig(models.config()))
    for model in (built, hf_mhc.MHCForCausalLM.from_pretrained(moved_folder)):
        assert_rates(ROUTES[route](model, tmp_path, 8e-3, None), model, phi=1e-3, bias=3e-3, alpha=1e-3)


def test_a_rate_of_zero_trains_nothing(tmp_path):
    model = models.moved(boundary="tables", channel_gains=True)
    before = copy.deepcopy(model.state_dict())
    training.trainer(model, tmp_path, learning_rate=0.0, max_steps=2, weight_decay=0.1).train()
    models.assert_same(model.state_dict(), before)


def test_the_small_rate_of_dpo_reaches_the_connections(moved_folder, tmp_path):
    model = hf_mhc.MHCForCausalLM.from_pretrained(moved_folder)
    optimizer = trl_trainer("DPO", model, tmp_path, {"learning_rate": 1e-6}).create_optimizer()
    assert_rates(optimizer, model, phi=5e-5, bias=1.5e-4, alpha=5e-5)


@pytest.mark.parametrize("boundary", ["tables", "learned"])
def test_a_few_fixed_weights_do_not_make_a_frozen_base(boundary):
    with_router_bias = hf_mhc.retrofit(families.plain("ernie4_5_moe"), boundary=boundary)
    assert not all(parameter.requires_grad for parameter in with_router_bias.parameters())
    with_fixed_norm, with_only_a_norm = models.moved(boundary=boundary), models.moved(boundary=boundary)
    with_fixed_norm.model.norm.requires_grad_(False)
    models.freeze_base(with_only_a_norm).model.norm.requires_grad_(True)
    for model, rate in ((with_router_bias, 4e-3), (with_fixed_norm, 4e-3), (with_only_a_norm, 2e-5)):
        assert rates_by_role(torch.optim.AdamW(hf_mhc.param_groups(model), 4e-3), model)["boundary"] == [rate]


def test_an_unconstrained_matrix_gets_a_tenth_of_the_rates():
    model = models.moved(manifold="unconstrained")
    found = rates_by_role(torch.optim.AdamW(hf_mhc.param_groups(model), 1e-5), model)
    assert found["bias"] == pytest.approx([1.5e-4, 1.5e-3])


def test_a_rate_that_is_written_into_a_group_stays_and_the_optimizer_pickles():
    model = models.moved()
    groups = hf_mhc.param_groups(model)
    groups[-1]["lr"] = 0.5
    model, optimizer = pickle.loads(pickle.dumps((model, torch.optim.AdamW(groups, 1e-6))))
    assert_rates(optimizer, model, phi=5e-5, alpha=5e-5, bias=0.5)


@pytest.mark.parametrize("lr", [-1e-3, float("nan")])
def test_an_impossible_rate_is_refused(lr):
    with pytest.raises(ValueError, match="lr must be a finite number"):
        hf_mhc.param_groups(models.moved(), lr=lr)


@pytest.mark.parametrize("route", ROUTES)
def test_only_an_optimizer_without_our_groups_draws_the_warning(route, tmp_path):
    model = models.moved(boundary="learned")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*mHC")
        ROUTES[route](model, tmp_path, 1e-6, None).step()
    with pytest.warns(UserWarning, match="1e-06, at which they hardly move"):
        torch.optim.AdamW(model.parameters(), 1e-6).step()


def test_a_run_logs_its_rates_once_and_resumes_with_them(tmp_path, caplog):
    def logged(trainer, checkpoint=None):
        caplog.clear()
        with caplog.at_level(logging.INFO, "hf_mhc"):
            trainer.train(checkpoint)
        return [message.rpartition(": ")[2] for message in caplog.messages if "learning rates" in message]

    settings = {"learning_rate": 1e-6, "warmup_steps": 2, "save_strategy": "steps", "save_steps": 2}
    first = hf_mhc.prepare_trainer(training.trainer(models.moved(), tmp_path, **settings), {"bias": 0.02})
    resumed = training.trainer(models.moved(), tmp_path, **settings)
    assert logged(first) == logged(resumed, str(tmp_path / "checkpoint-2")) == ["alpha 5e-05, bias 0.02, phi 5e-05."]
    models.assert_same(resumed.model.state_dict(), first.model.state_dict())

    own = training.trainer(models.moved(), tmp_path, max_steps=2)
    own.optimizer = hf_mhc.muon(own.model, 1e-5)
    assert logged(own) == ["alpha 0.0005, bias 0.0015, phi 0.0005."]


def test_a_run_whose_two_groups_happen_to_share_a_rate_resumes(tmp_path):
    def run(checkpoint=None):
        model = models.freeze_base(models.moved(dynamic=False))
        model.model.norm.requires_grad_(True)
        trainer = training.trainer(model, tmp_path, save_strategy="steps", save_steps=2, learning_rate=3e-3)
        trainer.train(checkpoint)
        assert trainer.lr_scheduler.base_lrs == [3e-3, 3e-3]
        return model.state_dict()

    unbroken = run()
    models.assert_same(run(str(tmp_path / "checkpoint-2")), unbroken)
