"""One outside system in each module."""
