"""Maps from logits to mixing matrices. Each is a file of its own, which registers it by name."""

from hf_mhc.manifolds import identity, permutations, unconstrained  # noqa: F401
from hf_mhc.manifolds.base import Manifold, register_manifold  # noqa: F401
from hf_mhc.manifolds.simplex import simplex
from hf_mhc.manifolds.sinkhorn import sinkhorn

__all__ = ["simplex", "sinkhorn"]
