"""Maps from logits to mixing matrices."""

from hf_mhc.manifolds.simplex import simplex
from hf_mhc.manifolds.sinkhorn import sinkhorn

__all__ = ["simplex", "sinkhorn"]
