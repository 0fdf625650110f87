"""Maps from logits to mixing matrices."""

from hf_mhc.manifolds.sinkhorn import sinkhorn

__all__ = ["sinkhorn"]
