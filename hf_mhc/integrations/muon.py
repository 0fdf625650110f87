"""An alias of `trainer.muon`, because stored pickles of the optimizer import Muon from this module."""

from hf_mhc.integrations.trainer.muon import Muon

__all__ = ["Muon"]
