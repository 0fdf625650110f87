"""Each patch leaves plain models alone. Where it no longer fits, only an mHC model gets an error."""

import copy
import importlib
import inspect
import pickle
import pkgutil
import re
import sys
import types
import warnings

import peft
import pytest
import torch
from peft.utils import hotswap
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM

import hf_mhc
from hf_mhc._upstream import patches
from tests.support import models, processes, training
from tests.support.features import trl_trainer

# As much of vLLM as the patches meet. `make test-vllm` runs the real one.
VLLM = {
    "__init__": "__version__ = '99.1'",
    "model_executor/models/transformers/base": """
import types

class Base:
    pp_group = types.SimpleNamespace(world_size=1)
    def __init__(self, config): self.config = config
    def _decorate_cls_for_torch_compile(self, cls): pass
    def set_aux_hidden_state_layers(self, layers): pass
""",
    "lora/worker_manager": """
class WorkerLoRAManager:
    def _load_adapter(self, lora_request): pass
""",
}


# sentence-transformers is optional, and tests/integrations/test_sentence_transformers.py covers its patch.
PATCHES = [name for name, target in patches.TARGETS.items() if target.feature != "sentence-transformers"]


@pytest.fixture(scope="module", autouse=True)
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    for name, code in VLLM.items():
        (path := folder / f"vllm/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
    # TRL must not take the stand-in for vLLM.
    for target in map(patches.TARGETS.get, PATCHES):
        if not target.module.startswith("vllm"):
            importlib.import_module(target.module)
    sys.path.insert(0, str(folder))
    yield
    sys.path.remove(str(folder))
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def train(load, folder):
    training.trainer(load(), folder, max_steps=1).train()


def adapt(load, folder):
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(load(), config, mixed=True)
    peft.get_peft_model(load(), config).save_pretrained(folder)
    model = peft.PeftModel.from_pretrained(load(), folder)
    if not models.connections(model):
        hotswap.hotswap_adapter(model, str(folder), "default")


def shard(load, folder):
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        fully_shard(load(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    finally:
        torch.distributed.destroy_process_group()


def serve(load, folder):
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.models.transformers.base import Base

    model = load()
    Base(model.config)._decorate_cls_for_torch_compile(cls=type(model))
    Base(model.config).set_aux_hidden_state_layers((1,))
    for path in (folder, "maker/adapter"):
        WorkerLoRAManager()._load_adapter(types.SimpleNamespace(lora_path=path))


def align(method):
    def use(load, folder):
        trainer = trl_trainer(method, load(), folder, {"max_steps": 1})
        if models.connections(trainer.model):
            trainer.train()

    return use


USES = {"Trainer": train, "PEFT": adapt, "FSDP": shard, "vLLM": serve} | {
    f"{method}Trainer": align(method) for method in patches.TRL_METHODS
}


def owner_of(target):
    path, _, name = target.function.rpartition(".")
    return pkgutil.resolve_name(f"{target.module}:{path}"), name


def unpatched(target):
    installed = inspect.getattr_static(*owner_of(target))
    if isinstance(installed, staticmethod | classmethod):
        return type(installed)(installed.__func__.__wrapped__)
    return installed.__wrapped__


@pytest.mark.parametrize("name", PATCHES)
def test_it_fits_and_is_in_place(name):
    target = patches.TARGETS[name]
    patches.require(target.feature)
    assert getattr(*owner_of(target)).__code__.co_filename == patches.__file__


@pytest.mark.parametrize("name", PATCHES)
def test_a_patched_function_pickles_and_copies(name):
    function = getattr(*owner_of(patches.TARGETS[name]))
    assert pickle.loads(pickle.dumps(function)) == function == copy.deepcopy(function)


def test_a_copy_of_a_plain_trainers_method_trains_the_copy(tmp_path):
    trainer = training.trainer(models.plain(), tmp_path, max_steps=1)
    train_the_copy = copy.deepcopy(trainer.train)
    assert train_the_copy().global_step == 1
    assert trainer.state.global_step == 0


CHANGES = {
    "moved": lambda target: target._replace(module=f"{target.module}_of_old"),
    "renamed": lambda target: target._replace(function=f"{target.function}_of_old"),
    "other arguments": lambda target: target._replace(arguments=("of_old",)),
}


@pytest.mark.parametrize("name", PATCHES)
def test_where_it_does_not_fit_only_an_mhc_model_notices(name, plain_folder, monkeypatch, tmp_path):
    target = patches.TARGETS[name]
    use, library = USES[target.feature], target.module.partition(".")[0]
    with monkeypatch.context() as patch:
        patch.setattr(patches, "_handle", lambda *_: pytest.fail("A plain model's call was handled."))
        use(lambda: AutoModelForCausalLM.from_pretrained(plain_folder), tmp_path / "plain")

    version = re.escape(f"{library} {sys.modules[library].__version__}")
    for change, changed in CHANGES.items():
        with monkeypatch.context() as patch:
            patch.setitem(patches.TARGETS, name, changed(target))
            # We would never have wrapped it.
            if change != "other arguments":
                patch.setattr(*owner_of(target), unpatched(target))
            with pytest.raises(ValueError, match=f"does not fit {version}: .*of_old"):
                use(lambda: hf_mhc.MHCForCausalLM.from_pretrained(plain_folder), tmp_path / "mhc")


def test_fsdp_still_warns_about_other_modules(plain_folder, tmp_path):
    shard(lambda: hf_mhc.MHCForCausalLM.from_pretrained(plain_folder), tmp_path)
    ignored = [message for action, message, *_ in warnings.filters if action == "ignore" and message]
    assert any(each.match("FSDP2-wrapped module (FSDPStreamConnection) returned a view") for each in ignored)
    assert not any(each.match("FSDP2-wrapped module (FSDPLinear) returned a view") for each in ignored)


def test_a_plain_run_outlives_missing_names_and_imports_none_of_our_models(plain_folder, tmp_path):
    code = """
        import sys, peft, peft.utils.hotswap, peft.utils.constants, transformers
        del peft.utils.hotswap.hotswap_adapter_from_state_dict, peft.utils.constants.DUMMY_TARGET_MODULES
        import hf_mhc

        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), peft.LoraConfig())
        args = transformers.TrainingArguments("out", max_steps=1, use_cpu=True)
        transformers.Trainer(model, args, train_dataset=[{"input_ids": [3, 4], "labels": [3, 4]}]).train()
        assert "hf_mhc.connections" not in sys.modules
    """
    processes.python(code, plain_folder, cwd=tmp_path)
