import copy
import pickle

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import hf_mhc
from hf_mhc.integrations.trainer import muon as source
from hf_mhc.models.families import FAMILIES
from tests.support import families, models, training


def orthogonalised(model):
    chosen = {p for group in hf_mhc.muon(model).param_groups if "ns_steps" in group for p in group["params"]}
    return {name for name, parameter in model.named_parameters() if parameter in chosen}


def test_it_steps_as_pytorchs_two_optimizers_do_also_after_loading_its_state(monkeypatch):
    monkeypatch.setattr(source, "_product_dtype", lambda _: torch.bfloat16)
    model = models.moved()
    twin = copy.deepcopy(model)
    matrices = [p for name, p in twin.named_parameters() if name.endswith("_proj.weight")]
    groups = hf_mhc.param_groups(twin, 0.1, {"bias": 0.02})
    groups = [group | {"params": [p for p in group["params"] if p not in set(matrices)]} for group in groups]
    parts = [torch.optim.Muon(matrices, 8e-3, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(groups, 8e-3)]
    state = None
    for _ in range(3):
        optimizer = hf_mhc.muon(model, 8e-3, connection_lr={"bias": 0.02})
        optimizer.load_state_dict(state or optimizer.state_dict())
        models.gradients(model), models.gradients(twin)
        for each in (optimizer, *parts):
            each.step()
        state = optimizer.state_dict()
    models.assert_same(model.state_dict(), twin.state_dict())


@given(st.integers(1, 3), st.integers(2, 6), st.booleans(), st.integers(0, 99), st.sampled_from([1, 2**24]))
def test_each_expert_gets_an_orthogonal_step_of_its_own(experts, width, is_tall, seed, batch_elements):
    torch.manual_seed(seed)
    shape = (experts, 4 * width, width) if is_tall else (experts, width, 4 * width)
    model = nn.ModuleList([nn.ParameterList([torch.zeros(shape) for _ in range(2)])])
    for parameter in model.parameters():
        parameter.grad = torch.randn(shape) * 100.0 ** torch.arange(experts)[:, None, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
        patch.setattr(source, "_BATCH_ELEMENTS", batch_elements)
        hf_mhc.muon(model, lr=1.0).step()
    for parameter in model.parameters():
        left, _, right = torch.linalg.svd(parameter.grad, full_matrices=False)
        step = left.mT @ parameter.detach() @ right.mT / (-0.2 * (4 * width) ** 0.5)
        lengths = step.diagonal(dim1=1, dim2=2)
        assert 0.6 < lengths.min() <= lengths.max() < 1.25
        # Products in bf16 would be off by a hundredth.
        assert (step - lengths.diag_embed()).abs().max() < 1e-4


def test_shards_that_are_offloaded_from_a_gpu_are_orthogonalised_there_and_stepped_on_the_cpu(monkeypatch, request):
    """The meta device stands in for the GPU. The tensors are fake, because real ones cannot be copied back from it."""
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    devices, orthogonalise = [], source._orthogonalised

    def note_device(updates, group):
        devices.append(updates[0].device.type)
        return orthogonalise(updates, group)

    monkeypatch.setattr(source, "_orthogonalised", note_device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        shards = [DTensor.from_local(torch.ones(4, 8), mesh, [Shard(0)]) for _ in range(3)]
        model = nn.ModuleList([nn.ParameterList(shards)])
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        monkeypatch.setattr(type(mesh), "device_type", "meta")
        monkeypatch.setattr(torch, "meta", torch.cpu, raising=False)  # DTensor asks this module for a device count.
        hf_mhc.muon(model).step()
    assert devices == ["meta"]
    assert {parameter.to_local().device.type for parameter in model.parameters()} == {"cpu"}


def multiplied_by_a_vector(model):
    """Found by running the model: the weights that reach a matrix product, whole or one expert at a time."""
    found, names = set(), {p.untyped_storage().data_ptr(): name for name, p in model.named_parameters()}

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__.removeprefix("_grouped_") in ("mm", "addmm", "bmm", "baddbmm"):
                factors = args[:2] if "grouped" in str(func) else args[-2:]
                found.update(names.get(each.untyped_storage().data_ptr()) for each in factors)
            return func(*args, **kwargs or {})

    with Products(), torch.no_grad():
        model(input_ids=models.IDS, use_cache=False)
    return found - {None}


@pytest.mark.parametrize(
    "model_type", sorted(FAMILIES & transformers.MODEL_FOR_CAUSAL_LM_MAPPING._model_mapping.keys())
)
def test_it_takes_the_matrices_of_the_layers_in_every_family(model_type):
    fields = {"tie_word_embeddings": False} | ({"use_qk_norm": True} if model_type == "cohere" else {})
    # A layer that sends every token to the experts without weights would run none of the others.
    fields |= {"zero_expert_num": 0} if model_type == "longcat_flash" else {}
    model = families.plain(model_type, **fields)
    model.set_experts_implementation("eager")
    used = multiplied_by_a_vector(model)
    # One of a single row, such as a shared expert's gate, is a vector.
    expected = {
        name
        for name in used
        if any(map(str.isdigit, name.split("."))) and min(model.get_parameter(name).shape[-2:]) > 1
    }
    assert orthogonalised(hf_mhc.retrofit(model)) == expected != set()


def test_a_subclasss_head_and_an_adapters_table_and_head_get_adamw():
    model = models.moved()
    model.heads = nn.ModuleList([nn.Linear(32, 5)])
    assert not any("heads" in name for name in orthogonalised(model))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"]))
    assert {name.split(".")[-4] for name in orthogonalised(adapted)} == {"q_proj"}


def test_it_takes_any_schedule_and_another_group_and_pickles():
    model, extra = models.moved(), nn.Parameter(torch.ones(3))
    optimizer = hf_mhc.muon(model, 1e-2)
    optimizer.add_param_group({"params": [extra], "weight_decay": 0})
    schedule = transformers.get_scheduler("cosine_with_min_lr", optimizer, 0, 1, {"min_lr": 1e-4})
    (model(models.IDS, labels=models.IDS).loss + extra.sum()).backward()
    optimizer.step(), schedule.step()
    assert extra.tolist() == pytest.approx([0.99] * 3) and optimizer.param_groups[0]["lr"] == pytest.approx(1e-4)

    model, optimizer = pickle.loads(pickle.dumps((model, hf_mhc.muon(model))))
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 10)
    before = models.gradients(model) and copy.deepcopy(model)
    optimizer.step()
    assert not any(
        torch.equal(p, q)
        for p, q in zip(model.model.layers[1].parameters(), before.model.layers[1].parameters(), strict=True)
    )


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_connections_of_an_adapter_train(is_trained, tmp_path):
    model = models.moved() if is_trained else hf_mhc.retrofit(models.plain())
    model = (hf_mhc if is_trained else peft).get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    trainer = training.trainer(model, tmp_path)
    trainer.optimizer, before = hf_mhc.muon(model, 1e-2), trainer.evaluate()["eval_loss"]
    hf_mhc.prepare_trainer(trainer).train()
    connection = model.get_base_model().model.layers[1].ffn_hc
    assert (connection.modules_to_save.default.bias - connection.original_module.bias).abs().max() > 3e-3
    assert trainer.evaluate()["eval_loss"] < before


def test_connections_cannot_join_an_adapter_after_the_optimizer_is_built(tmp_path):
    trainer = training.trainer(peft.get_peft_model(models.moved(), peft.LoraConfig()), tmp_path)
    trainer.optimizer = hf_mhc.muon(trainer.model)
    with pytest.raises(ValueError, match="build the optimizer after that"):
        hf_mhc.prepare_trainer(trainer)


def test_a_pickle_finds_it_under_its_first_name():
    assert pickle.loads(b"chf_mhc.integrations.muon\nMuon\n.") is type(hf_mhc.muon(models.plain()))
