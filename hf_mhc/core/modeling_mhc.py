"""A model with manifold-constrained hyper-connections (mHC, arXiv 2512.24880), for PyTorch and Transformers alone.

This file and the `mhc_*.py` beside it are the core of the hf-mhc package, copied unchanged. They are the same in every
checkpoint that one release saves. To read them in order:

    mhc_manifolds, mhc_reference    the mathematics
    mhc_connection, mhc_kinds       the modules that hold the parameters
    mhc_residual, mhc_layer         how a layer's residual additions are routed through the connections
    mhc_stack, mhc_families         which layers have connections
    mhc_config, mhc_model           loading and saving
"""

import importlib

from .mhc_config import BaseConfig
from .mhc_model import BaseModel, define_model_classes

try:
    # Where the package is installed, its classes take over, and run the connections on fused kernels.
    MHCConfig = importlib.import_module("hf_mhc").MHCConfig
except ImportError:

    class MHCConfig(BaseConfig):  # type: ignore[no-redef]
        """The config of an mHC model."""

    class MHCPreTrainedModel(BaseModel):
        """The base class of `MHCModel`, `MHCForCausalLM` and the other counterparts of the Auto classes."""

        config_class = MHCConfig

    define_model_classes(MHCPreTrainedModel)

# The `auto_map` of a checkpoint's config.json names the model classes as attributes of this module.
globals().update(MHCConfig.model_classes)
