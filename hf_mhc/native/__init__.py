"""Fused kernels for models that were trained with hyper-connections of their own."""

from hf_mhc.native.connections import NativeConnection
from hf_mhc.native.layers import FusedLayer, fuse, is_native, temporarily_fused

__all__ = ["FusedLayer", "NativeConnection", "fuse", "is_native", "temporarily_fused"]
