"""A module of the user's own, retrofitted or made of building blocks, with PyTorch's tools, Trainer and PEFT."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import hf_mhc
from hf_mhc.diagnostics import Recorder
from hf_mhc.integrations.trainer.muon import layer_matrices
from hf_mhc.kernels import recompute
from tests.support import models, modules, processes
from tests.support.models import assert_near, assert_same
from tests.support.modules import IDS, WIDTH, Block, assert_same_function

RATES = {"phi": 1e-3, "rmsnorm_alpha": 1e-3, "bias": 3e-3}


@pytest.fixture(params=[modules.moved_gpt, modules.built_gpt], ids=["retrofit", "blocks"])
def build(request):
    return request.param


def gradients(model):
    return torch.autograd.grad(model(IDS, IDS)["loss"], list(model.parameters()))


def assert_default_rates(optimizer, model):
    rates = {p: group.get("initial_lr", group["lr"]) for group in optimizer.param_groups for p in group["params"]}
    assert len(rates) == len(list(model.parameters()))
    for name, parameter in model.named_parameters():
        assert rates[parameter] == (RATES[name.rpartition(".")[2].removesuffix("_res")] if "_hc." in name else 1e-4)


def trainer_for(model, folder, **settings):
    settings = {"max_steps": 4, "learning_rate": 1e-4, "logging_steps": 2, "save_steps": 2, "use_cpu": True} | settings
    data = [{"input_ids": row, "labels": row} for row in IDS]
    return Trainer(model, TrainingArguments(folder, disable_tqdm=True, **settings), train_dataset=data)


def test_a_state_dict_loads_into_a_model_that_is_built_again(build):
    model, again = models.move_adapter(build()), build()
    again.load_state_dict(model.state_dict())
    assert_same(again(IDS), model(IDS))


def test_a_retrofit_keeps_the_names_of_the_plain_weights():
    names = {name for name in modules.moved_gpt().state_dict() if "_hc." not in name}
    assert names == set(modules.GPT().state_dict())


def test_a_copy_is_the_same_and_independent(build, tmp_path):
    model = build()
    expected = model(IDS)
    torch.save(model, tmp_path / "model.pt")
    copies = [copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)]
    models.move_connections(model, seed=5)
    assert not torch.allclose(model(IDS), expected)
    assert_same([each(IDS) for each in copies], [expected] * 2)


def test_the_connections_get_their_rates(build):
    model = build()
    assert_default_rates(torch.optim.AdamW(hf_mhc.param_groups(model), lr=1e-4), model)
    optimizer = hf_mhc.muon(model, lr=1e-4)
    assert_default_rates(optimizer, model)
    linears = {each.weight for each in model.transformer.h.modules() if isinstance(each, nn.Linear)}
    assert {p for group in optimizer.param_groups if "ns_steps" in group for p in group["params"]} == linears


def test_muon_finds_the_same_blocks_of_a_sequential_with_connections_and_without():
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(), Block(), head)
    expected = {p for block in (model[1], model[2]) for p in block.parameters() if p.ndim == 2}
    assert layer_matrices(model) == expected
    hf_mhc.retrofit(model, (modules.noise(2, 5, WIDTH),))
    assert set(hf_mhc.muon(model).param_groups[0]["params"]) == expected


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_streams_are_recomputed_in_the_backward_pass(build, is_checkpointed, monkeypatch):
    model, outputs = build(4, checkpoint=is_checkpointed).train(), []
    for layer in model.transformer.h[:-1]:
        layer.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output.untyped_storage())))

    def kept_and_gradients():
        outputs.clear()
        loss = model(IDS, IDS)["loss"]
        gc.collect()
        return sum(each() is not None for each in outputs), torch.autograd.grad(loss, list(model.parameters()))

    few, actual = kept_and_gradients()
    monkeypatch.setattr(recompute, "_BLOCK", 1)
    many, expected = kept_and_gradients()
    assert (few, many) == (0, len(model.transformer.h) - 1)
    assert_same(actual, expected)


def test_checkpointing_runs_each_branch_again_for_the_same_gradients(build):
    model, checkpointed, calls = build().train(), build(checkpoint=True).train(), []
    checkpointed.load_state_dict(model.state_dict())
    attention = next(each for each in checkpointed.modules() if isinstance(each, modules.Attention))
    attention.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(gradients(checkpointed), gradients(model))
    assert len(calls) == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_as_one_graph(build, backend):
    torch.compiler.reset()
    model = build(2)
    assert_same_function(model, torch.compile(model, fullgraph=True, backend=backend)(IDS), model(IDS))


class Interrupted(Block):
    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        torch._dynamo.graph_break()
        return x + self.mlp(self.ln_2(x))


def test_it_compiles_with_a_graph_break_inside_a_block():
    torch.compiler.reset()
    model = models.move_connections(hf_mhc.retrofit(modules.plain(modules.GPT, 2, Interrupted), (IDS,)))
    assert_same_function(model, torch.compile(model, backend="aot_eager")(IDS), model(IDS))


def test_a_compiled_model_is_recorded(build):
    torch.compiler.reset()
    model, runs = build(1), []
    compiled = torch.compile(model, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    compiled(IDS)
    with Recorder(model) as recorder:
        compiled(IDS)
    compiled(IDS)
    assert (len(runs), recorder.tokens) == (2, IDS.numel())
    assert recorder.report().summary == pytest.approx(hf_mhc.inspect(model, IDS).summary, rel=1e-4, abs=1e-6)


def test_a_compiled_model_is_retrofitted_and_inspected_without_compiling():
    def no_backend(*_):
        raise AssertionError("The model was compiled.")

    model = hf_mhc.retrofit(torch.compile(modules.plain(), backend=no_backend), (IDS,))
    report = hf_mhc.inspect(models.move_connections(model), IDS)
    assert report.summary == hf_mhc.inspect(model._orig_mod, IDS).summary and report.tokens == IDS.numel()


@pytest.mark.slow
def test_it_compiles_with_checkpointing(build):
    torch.compiler.reset()
    model = build(2, checkpoint=True).train()
    assert_same_function(model, torch.compile(model, fullgraph=True, backend="aot_eager")(IDS), model(IDS))


def test_it_exports_with_a_free_length(build):
    model, length = build(1).eval(), torch.export.Dim("length", min=2, max=30)
    program = torch.export.export(model, (IDS,), dynamic_shapes=({1: length},))
    assert_near(program.module()(IDS[:, :4]), model(IDS[:, :4]))


def test_trainer_gives_the_rates_runs_the_callbacks_and_resumes(build, tmp_path):
    def run(**kwargs):
        torch.manual_seed(0)
        model = build(2)
        # Trainer saves a plain module with safetensors, which takes no tied weights.
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        trainer = trainer_for(model, tmp_path)
        trainer.add_callback(hf_mhc.DiagnosticsCallback(trainer))
        trainer.add_callback(hf_mhc.TemperatureSchedule(3.0, 2.0))
        trainer.train(**kwargs)
        return trainer

    whole = run()
    assert_default_rates(whole.optimizer, whole.model)
    logs = whole.state.log_history[:2]
    assert [each["mhc/temperature"] for each in logs] == [2.75, 2.25]
    assert all(each["mhc/movement"] > 0.01 for each in logs)
    again = build(2, mixing_temperature=2.0)
    again.lm_head.weight = nn.Parameter(again.lm_head.weight.detach().clone())
    again.load_state_dict(whole.model.state_dict())
    assert_same(again(IDS), whole.model(IDS))
    assert_same(run(resume_from_checkpoint=tmp_path / "checkpoint-2").model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("wrap", [peft.get_peft_model, hf_mhc.get_peft_model])
@pytest.mark.parametrize("is_built", [False, True])
def test_an_adapter_holds_the_connections(wrap, is_built, tmp_path):
    def fresh():
        torch.manual_seed(0)
        return modules.BuiltGPT(2) if is_built else hf_mhc.retrofit(modules.plain(depth=2), (IDS,))

    model = models.move_adapter(wrap(fresh(), peft.LoraConfig(target_modules=["qkv"])))
    assert hf_mhc.inspect(model, IDS).summary["movement"] > 0.01
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(fresh(), tmp_path)
    assert_same(loaded(IDS), model(IDS))
    with model.disable_adapter():
        assert_same(model(IDS), fresh()(IDS))
    assert_near(model.merge_and_unload()(IDS), loaded(IDS))


@pytest.mark.slow
def test_ddp_and_fsdp2_in_two_processes():
    processes.torchrun(2, "-m", "tests.support.modules_in_parallel")
