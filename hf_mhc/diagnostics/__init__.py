"""Tools that show what a model's connections have learned: `inspect`, `record_mappings` and `ablate`."""

from hf_mhc.diagnostics.ablation import ablate
from hf_mhc.diagnostics.inspection import inspect
from hf_mhc.diagnostics.mappings import record_mappings
from hf_mhc.diagnostics.record import Recorder
from hf_mhc.diagnostics.report import Report

__all__ = ["Recorder", "Report", "ablate", "inspect", "record_mappings"]
