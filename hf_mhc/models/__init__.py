"""Connections inside a Transformers model: where they go, how a layer runs them, and how they load."""
