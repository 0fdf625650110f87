"""Fused kernels for models that were trained with hyper-connections of their own."""

from hf_mhc.native.connections import NativeConnection
from hf_mhc.native.layers import FusedLayer, fuse, fused_meanwhile, is_native

__all__ = ["FusedLayer", "NativeConnection", "fuse", "fused_meanwhile", "is_native"]
