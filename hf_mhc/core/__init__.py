"""The modelling code that every checkpoint carries: saving a model copies the other files of this folder unchanged.

They need only PyTorch and Transformers. They import each other as `from .name import ...`, because Transformers follows
only that form when it fetches remote code. The rest of the package subclasses them, to add fused kernels, validation
and integrations.
"""
