"""Run by two processes, with a folder: record what FSDP2 communicates in a training step, for each of `CASES`.

For each case, the folder gets the order of the events, and the gradients beside those of a single process.
"""

import contextlib
import copy
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups
from torch.distributed.tensor import DTensor, distribute_tensor

import hf_mhc
from tests.support import models
from tests.support.models import IDS

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
# FSDP casts nothing to this type but the gradients. So connections get their own group, and results match closely.
EXACT = MixedPrecisionPolicy(reduce_dtype=torch.float64)


class Case(NamedTuple):
    options: dict | None  # None stands for the plain model.
    policy: MixedPrecisionPolicy = EXACT
    checkpointing: str | None = None
    has_adapter: bool = False
    dtype: torch.dtype = torch.float32


TABLES = {"connection": "grouped", "boundary": "tables"}
CASES = {
    "plain": Case(None),
    "fp32": Case({}, MixedPrecisionPolicy()),
    "bf16 policy": Case({}, BF16),
    "bf16 weights": Case({}, MixedPrecisionPolicy(), dtype=torch.bfloat16),
    "gains": Case({"channel_gains": True}),
    "static": Case({"dynamic": False}),
    "history": Case({"connection": "history"}),
    "learned": Case({"boundary": "learned"}),
    "tables": Case(TABLES),
    "tables in fp32": Case(TABLES, MixedPrecisionPolicy()),
    "adapter": Case({}, has_adapter=True),
    "checkpointed": Case({}, checkpointing="transformers"),
    "checkpointed tables": Case(TABLES, checkpointing="transformers"),
    "checkpointed adapter": Case(TABLES, checkpointing="transformers", has_adapter=True),
    "checkpoint wrapper": Case({}, checkpointing="wrapper"),
    "reentrant": Case(TABLES, checkpointing="reentrant"),
}


def build(case):
    model = (models.plain() if case.options is None else models.moved(**case.options)).to(case.dtype).train()
    if case.checkpointing in ("transformers", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": case.checkpointing == "reentrant"})
    if case.has_adapter:
        model = models.move_adapter(hf_mhc.get_peft_model(model, peft.LoraConfig()))
    return model


def layers_of(model):
    return (model.get_base_model() if isinstance(model, peft.PeftModel) else model).model.layers


def shard(model, checkpointing=None, **settings):
    layers = layers_of(model)
    for index, layer in enumerate(layers):
        layers[index] = fully_shard(checkpoint_wrapper(layer) if checkpointing == "wrapper" else layer, **settings)
    return fully_shard(model, **settings)


@contextlib.contextmanager
def recording(model):
    """Yield a list that gets each collective with its parameters' names, and the beginning of each backward pass."""
    events = []

    def recorded(kind, function):
        def record(parameters, *args, **kwargs):
            events.append((kind, [each._param_fqn or "" for each in parameters]))
            return function(parameters, *args, **kwargs)

        return record

    def watch(index):
        def hook(module, args, output):
            if output.requires_grad:
                output.register_hook(lambda _: events.append(("backward", [f"layers.{index}."])))

        return hook

    for index, layer in enumerate(layers_of(model)):
        layer.mlp.register_forward_hook(watch(index))
    with (
        mock.patch.object(groups, "foreach_all_gather", recorded("gather", groups.foreach_all_gather)),
        mock.patch.object(groups, "foreach_reduce", recorded("reduce", groups.foreach_reduce)),
    ):
        yield events


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().float().flatten()


def backward(model, ids):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def gradients(model):
    parameters = models.connections(model).values() or model.parameters()
    return torch.cat([whole(each.grad) for each in parameters if each.grad is not None])


def measure(sharded, single, ids):
    """Take a step with both models, and record the sharded one's next step, which must see the new weights."""
    for model, rows in ((sharded, ids), (single, IDS)):
        backward(model, rows)
        with torch.no_grad():
            model(input_ids=rows, use_cache=False)
        # FSDP keeps the root's parameters gathered after a forward pass, and must not keep the layers'.
        torch.optim.SGD(layers_of(model).parameters(), 0.05, foreach=False).step()
        if model is sharded:
            model.reshard()
        model.zero_grad()
    with recording(sharded) as events:
        backward(sharded, ids)
    backward(single, IDS)
    return {"events": events, "found": gradients(sharded), "expected": gradients(single)}


def retrofitted_after_sharding(has_run):
    model = shard(models.plain().train())
    if has_run:
        backward(model, IDS)
        model.zero_grad()
    stored = models.moved().state_dict()
    with torch.no_grad():
        for name, each in models.connections(hf_mhc.retrofit(model)).items():
            each.copy_(distribute_tensor(stored[name], each.device_mesh, each.placements))
    return model


def offloaded_muon_step(ids):
    single = models.moved().train()
    sharded = shard(copy.deepcopy(single), offload_policy=CPUOffloadPolicy(pin_memory=False))
    before, changes = torch.cat([whole(each) for each in single.parameters()]), []
    for model, rows in ((sharded, ids), (single, IDS)):
        backward(model, rows)
        hf_mhc.muon(model, eps=1e-4).step()
        changes.append(torch.cat([whole(each) for each in model.parameters()]) - before)
    return {"found": changes[0], "expected": changes[1]}


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank, results = distributed.get_rank(), {}
    row = IDS[rank : rank + 1]
    for name, case in CASES.items():
        torch.manual_seed(0)
        single = build(case)
        results[name] = measure(shard(copy.deepcopy(single), case.checkpointing, mp_policy=case.policy), single, row)
    for name, has_run in (("sharded first", False), ("run first", True)):
        results[name] = measure(retrofitted_after_sharding(has_run), models.moved().train(), row)
    results["muon"] = offloaded_muon_step(row)
    if rank == 0:
        torch.save(results, Path(sys.argv[1], "results.pt"))
    distributed.destroy_process_group()
