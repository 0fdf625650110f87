"""Each way of spreading a model over processes, against one. `python -m tests.support.cluster FOLDER KIND...`"""

import copy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as checkpoints
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers.distributed import DistributedConfig

import hf_mhc
from hf_mhc import MHCConfig, MHCForCausalLM
from hf_mhc.integrations.trainer import muon
from tests.support import families, models
from tests.support.models import assert_near, assert_same

IDS = torch.randint(2, models.VOCABULARY, (4, 12), generator=torch.Generator().manual_seed(5))


def whole(model):
    return {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value
        for key, value in model.state_dict().items()
    }


def own_rows():
    return IDS.chunk(distributed.get_world_size())[distributed.get_rank()]


def step(model, optimizer, ids):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def shard(model, **settings):
    for layer in model.model.layers:
        fully_shard(layer, **settings)
    return fully_shard(model, **settings)


def saved(model, folder):
    if distributed.get_rank() == 0:
        model.save_pretrained(folder)
    distributed.barrier()
    return folder


def mixture(options):
    return models.move_connections(hf_mhc.retrofit(families.plain("qwen3_moe"), **options))


def sharded_muon(options, folder):
    """In fp32, where the order of a sum changes little. With four processes, the shards are replicated too."""
    size = distributed.get_world_size()
    mesh = distributed.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("replicate", "shard"))
    single = mixture(options)
    model = shard(copy.deepcopy(single), mesh=mesh if size > 2 else mesh["shard"])
    optimizers, counts = [hf_mhc.muon(each, 1e-2, eps=1e-3) for each in (single, model)], []
    with mock.patch.object(muon, "_product_dtype", lambda _: torch.float32):
        for each, optimizer, ids in zip((single, model), optimizers, (IDS, own_rows()), strict=True):
            with mock.patch.object(muon, "_orthogonalised", wraps=muon._orthogonalised) as spy:
                step(each, optimizer, ids)
            counts.append(torch.tensor(sum(bool(one.any()) for call in spy.call_args_list for one in call.args[0])))
        distributed.all_reduce(counts[1])
        assert counts[0] == counts[1] > 0

        checkpoints.save(get_optimizer_state_dict(model, optimizers[1]), checkpoint_id=folder)
        resumed = hf_mhc.muon(model, 1e-2, eps=1e-3)
        checkpoints.load(state := get_optimizer_state_dict(model, resumed), checkpoint_id=folder)
        set_optimizer_state_dict(model, resumed, state)
        step(single, optimizers[0], IDS), step(model, resumed, own_rows())
    assert_near(whole(model), whole(single))


def experts(options, folder):
    single = mixture(options)
    config = DistributedConfig(tp_size=distributed.get_world_size(), ep_size=distributed.get_world_size())
    model = MHCForCausalLM.from_pretrained(saved(single, folder), distributed_config=config)
    assert len(model.model.layers[1].mlp.experts.down_proj.to_local()) < single.config.num_experts
    for each in (single, model):
        step(each.train(), torch.optim.SGD(each.parameters(), 0.1, foreach=False), IDS)
    assert_near(whole(model), whole(single))


def generation_in_stages(options, folder):
    config = DistributedConfig(pp_size=distributed.get_world_size())
    plain = models.plain(num_hidden_layers=4)
    moved = models.move_connections(hf_mhc.retrofit(copy.deepcopy(plain), **options))
    for name, single in (("plain", plain), ("moved", moved)):
        model = MHCForCausalLM.from_pretrained(saved(single, folder / name), distributed_config=config, **options)
        assert_near(models.logits(model), models.logits(single))
        assert_same(*(each.generate(IDS[:1], max_new_tokens=4, do_sample=False) for each in (model, single)))


def training_in_stages(options, folder):
    single = models.move_connections(hf_mhc.retrofit(models.plain(num_hidden_layers=4), **options)).train()
    model, index, count = copy.deepcopy(single), distributed.get_rank(), distributed.get_world_size()
    stage = PipelineStage(hf_mhc.pipeline_stage(model, index, count), index, count, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, lambda logits, ids: model.loss_function(logits, ids, models.VOCABULARY))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (single, model)]
    for _ in range(2):
        step(single, optimizers[0], IDS)
        schedule.step(*[IDS][: index == 0], target=IDS)
        optimizers[1].step(), optimizers[1].zero_grad()
    distributed.all_gather_object(parts := [None] * count, model.state_dict())
    assert_near({key: value for part in parts for key, value in part.items()}, single.state_dict())


def start(options, folder):
    def build():
        torch.manual_seed(3)
        return MHCForCausalLM(MHCConfig(families.config("qwen3_moe", tie_word_embeddings=True), **options))

    def shard_what_is_empty(model):
        assert all(parameter.is_meta for parameter in model.parameters())
        shard(model)

    model, single = hf_mhc.build_sharded(build, shard_what_is_empty, "cpu"), build()
    assert_same(whole(model), single.state_dict())
    for each, ids in ((single, IDS), (model, own_rows())):
        step(each, torch.optim.SGD(each.parameters(), 0.1), ids)
    assert_near(whole(model)["lm_head.weight"], single.lm_head.weight.detach())


CASES = [sharded_muon, experts, generation_in_stages, training_in_stages, start]

if __name__ == "__main__":
    folder, *kinds = sys.argv[1:]
    distributed.init_process_group("gloo")
    for case in CASES:
        for kind in kinds:
            case({"connection": kind}, Path(folder, case.__name__, kind))
            print("passed", case.__name__, kind, flush=True)
    distributed.destroy_process_group()
