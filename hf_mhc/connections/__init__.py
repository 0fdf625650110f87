"""The modules that stand in for a layer's residual additions."""

from hf_mhc.connections.base import (
    CONNECTION_NAMES,
    GAIN_NAMES,
    SUBLAYER_NAMES,
    Connection,
    is_connection_key,
    set_temperature,
)
from hf_mhc.connections.boundary import LearnedEntry, LearnedExit, collapse, expand
from hf_mhc.connections.gains import ChannelGain
from hf_mhc.connections.history import HistoryConnection
from hf_mhc.connections.streams import StreamConnection

__all__ = [
    "CONNECTION_NAMES",
    "GAIN_NAMES",
    "SUBLAYER_NAMES",
    "ChannelGain",
    "Connection",
    "HistoryConnection",
    "LearnedEntry",
    "LearnedExit",
    "StreamConnection",
    "collapse",
    "expand",
    "is_connection_key",
    "set_temperature",
]
