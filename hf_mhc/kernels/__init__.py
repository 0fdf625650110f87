"""The work on the residual streams: read them, write them, or step from one sublayer to the next."""

from hf_mhc.kernels.dispatch import read, step, write
from hf_mhc.kernels.types import Route, Weights

__all__ = ["Route", "Weights", "read", "step", "write"]
