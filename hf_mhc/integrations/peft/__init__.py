"""Adapters on an mHC model. Only `wrapping` and `merging` import PEFT, so a model without an adapter never does."""
