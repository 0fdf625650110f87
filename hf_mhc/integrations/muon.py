"""The name under which stored pickles of an optimizer look for Muon."""

from hf_mhc.integrations.trainer.muon import Muon

__all__ = ["Muon"]
