"""Support for other libraries and services, with one module or package for each."""
