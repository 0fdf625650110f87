"""Two steps of SGD under each way of sharding. Run by two processes, with two checkpoints and a folder.

The folder has a checkpoint for each of `OTHER_KINDS`, and gets the results.
"""

import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.distributed import DistributedConfig

from hf_mhc import MHCForCausalLM
from hf_mhc.connections import Connection
from tests.support import manual
from tests.support.models import IDS

OTHER_KINDS = ("grouped", "once_a_layer", "streams_with_tables")


def train(model, ids):
    """Returns the connections. Each must compute with fp32 weights."""

    def check(module, *_):
        assert {parameter.dtype for parameter in module.parameters()} <= {torch.float32}

    for module in model.modules():
        if isinstance(module, Connection):
            module.register_forward_pre_hook(check)
    optimizer = torch.optim.SGD(
        [p for name, p in model.train().named_parameters() if "layers" in name], 0.2, foreach=False
    )
    for _ in range(2):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    found = {name: value for name, value in model.state_dict().items() if "_hc." in name}
    return {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in found.items()}


def layer_by_layer(source, dtype=torch.float32, wrap=lambda layer: layer, root=False, **settings):
    model = MHCForCausalLM.from_pretrained(source, dtype=dtype)
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = fully_shard(wrap(layer), **settings)
    return fully_shard(model, **settings) if root else model


if __name__ == "__main__":
    plain, moved, out = sys.argv[1:]
    distributed.init_process_group("gloo")
    rank, half = distributed.get_rank(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    own = IDS[rank : rank + 1]
    results = {
        "layers alone": train(layer_by_layer(moved), own),
        "bf16 weights": train(layer_by_layer(moved, torch.bfloat16), own),
        "bf16 policy": train(layer_by_layer(moved, wrap=checkpoint_wrapper, root=True, mp_policy=half), own),
    }
    manual.own_kinds()
    for kind in OTHER_KINDS:
        results[kind] = train(layer_by_layer(Path(out, kind), wrap=checkpoint_wrapper, root=True), own)
    for name, source in (("plain", plain), ("moved", moved)):
        for way, ids in (("fsdp", own), ("tp", IDS)):
            config = DistributedConfig(**{f"{way}_size": 2})
            results[f"{way} {name}"] = train(MHCForCausalLM.from_pretrained(source, distributed_config=config), ids)
    torch.save(results, Path(out, f"{rank}.pt"))
    distributed.destroy_process_group()
