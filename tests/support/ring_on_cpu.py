"""PyTorch's ring attention knows only the GPU's kernels. This hands it the CPU's."""

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental._context_parallel import _attention

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def in_a_ring(operation, args, kwargs):
    named = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs
    mesh, placements = named["query"].device_mesh, named["query"].placements
    local = {name: each.to_local() if isinstance(each, DTensor) else each for name, each in named.items()}
    if operation is FORWARD:
        results = _attention._templated_ring_attention(mesh.get_group(), 2, operation, **local)
    else:
        ring = _attention._templated_ring_attention_backward
        results = ring(mesh.get_group(), 2, operation, grad_out_name="grad_out", **local)
    return tuple(DTensor.from_local(each.contiguous(), mesh, placements) for each in results)


def register():
    _attention.custom_ops.update({FORWARD: in_a_ring, BACKWARD: in_a_ring})
