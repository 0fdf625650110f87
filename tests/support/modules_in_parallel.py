"""A script for torchrun: under DDP and FSDP2, each process takes one row, and must get the whole batch's gradients."""

import copy

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hf_mhc
from tests.support import models, modules
from tests.support.modules import IDS


def sharded(model):
    for block in model.transformer.h:
        fully_shard(block)
    return fully_shard(model)


def gradient(model, ids):
    model(ids, ids)["loss"].backward()
    whole = (each.grad.full_tensor() if hasattr(each.grad, "full_tensor") else each.grad for each in model.parameters())
    return torch.cat([each.flatten() for each in whole])


distributed.init_process_group("gloo")
for build in (modules.moved_gpt, modules.built_gpt):
    for wrap in (DistributedDataParallel, sharded):
        torch.manual_seed(0)
        model = build(2)
        wrapped = wrap(copy.deepcopy(model))
        models.assert_near(gradient(wrapped, IDS[distributed.get_rank(), None]), gradient(model, IDS))
        for each in (wrapped, model):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        models.assert_near(wrapped(IDS), model(IDS))
        movements = [torch.tensor(hf_mhc.inspect(each, IDS).summary["movement"]) for each in (wrapped, model)]
        models.assert_near(*movements)
distributed.destroy_process_group()
