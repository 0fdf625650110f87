"""The kinds of connection. Each is a file of its own, which registers it by name."""

from hf_mhc.connections import grouped, history  # noqa: F401
from hf_mhc.connections.base import Connection, ConnectionModule, Role, Site, is_connection_key
from hf_mhc.connections.registry import register_connection
from hf_mhc.connections.streams import StreamConnection

__all__ = [
    "Connection",
    "ConnectionModule",
    "Role",
    "Site",
    "StreamConnection",
    "is_connection_key",
    "register_connection",
]
