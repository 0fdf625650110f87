"""Every private or renamed name of another library that we lean on. `tests/test_upstream.py` says which has moved."""
