"""The part of the package that a checkpoint carries: a save copies the other files of this folder unchanged.

They need only PyTorch and Transformers, and import each other as `from .name import ...`, the one form that
Transformers follows. The rest of the package subclasses them, to add fused kernels, validation and integrations.
"""
