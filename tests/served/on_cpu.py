"""What vLLM's CUDA wheel needs to run on a CPU: attention and experts, in PyTorch. It shows results, and not speed.

vLLM imports this module in each worker, because the settings name its class.
"""

import torch
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.attention.backends.cpu_attn import ops
from vllm.v1.worker import cpu_worker


class Worker(cpu_worker.CPUWorker):
    pass


def by_slot(cache):
    """A view `[blocks, slots, heads, size]`."""
    return cache.movedim(1, 2)


def write_to_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    [tokens] = torch.where(slot_mapping >= 0)
    place = torch.unravel_index(slot_mapping[tokens], by_slot(key_cache).shape[:2])
    by_slot(key_cache)[place], by_slot(value_cache)[place] = key[tokens], value[tokens]


def causal_attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **_):
    counts = query_start_loc.diff().tolist()
    requests = zip(
        *(each[: sum(counts)].split(counts) for each in (query, output)), seq_lens, block_table, strict=False
    )
    for queries, results, length, blocks in requests:
        positions, slots = torch.arange(length), key_cache.shape[2]
        place, group = (blocks[positions // slots], positions % slots), query.shape[1] // key_cache.shape[1]
        keys, values = (by_slot(cache)[place].repeat_interleave(group, 1).float() for cache in (key_cache, value_cache))
        scores = scale * torch.einsum("qhd,khd->hqk", queries.float(), keys)
        is_later = positions > positions[length - len(queries) :, None]
        results.copy_(torch.einsum("hqk,khd->qhd", scores.masked_fill(is_later, -torch.inf).softmax(-1), values))


def swiglu_experts(output, hidden, gate_and_up, down, _, __, weights, chosen, *___):
    gate, up = torch.einsum("tc,tkfc->tkf", hidden, gate_and_up[chosen.long()]).chunk(2, -1)
    output.copy_(torch.einsum("tk,tkf,tkcf->tc", weights, torch.nn.functional.silu(gate) * up, down[chosen.long()]))


cpu_moe.cpu_fused_moe, cpu_moe.cpu_prepack_moe_weight = swiglu_experts, lambda weight, _: weight
ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_to_cache, causal_attention
ops.cpu_attn_get_scheduler_metadata = torch.ops._C.init_cpu_memory_env = lambda *_, **__: None
