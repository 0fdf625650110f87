"""A recipe on many devices and machines, and what to book for it."""
