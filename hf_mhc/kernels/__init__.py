"""The work on the residual streams: read them for a sublayer, and write its output back."""

from hf_mhc.core.mhc_reference import Formula, Route, Unwritten, Weights
from hf_mhc.kernels.dispatch import read, streams_of, write

__all__ = ["Formula", "Route", "Unwritten", "Weights", "read", "streams_of", "write"]
