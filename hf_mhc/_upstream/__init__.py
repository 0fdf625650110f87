"""Every use of another library's private or renamed API. `tests/test_upstream.py` reports a name that has moved."""
