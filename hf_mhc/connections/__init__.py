"""The modules that stand in for a layer's residual additions."""

from hf_mhc.connections.base import CONNECTION_NAMES, Connection, is_connection_key
from hf_mhc.connections.boundary import collapse, expand
from hf_mhc.connections.streams import StreamConnection

__all__ = ["CONNECTION_NAMES", "Connection", "StreamConnection", "collapse", "expand", "is_connection_key"]
