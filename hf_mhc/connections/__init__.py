"""The modules that stand in for a layer's residual additions."""

from hf_mhc.connections.boundary import collapse, expand
from hf_mhc.connections.streams import CONNECTION_NAMES, StreamConnection, is_connection_key

__all__ = ["CONNECTION_NAMES", "StreamConnection", "collapse", "expand", "is_connection_key"]
