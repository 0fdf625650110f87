"""The core's kinds of connection on the fused kernels, with their options and figures, and the registry of kinds."""

from hf_mhc.connections import history  # noqa: F401  # Importing the module registers its kind.
from hf_mhc.connections.base import Connection
from hf_mhc.connections.registry import register_connection
from hf_mhc.connections.streams import StreamConnection
from hf_mhc.core.mhc_connection import ConnectionModule, Role, Site, is_connection_key

__all__ = [
    "Connection",
    "ConnectionModule",
    "Role",
    "Site",
    "StreamConnection",
    "is_connection_key",
    "register_connection",
]
