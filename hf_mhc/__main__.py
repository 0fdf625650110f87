"""The entry point of `python -m hf_mhc`, through which `accelerate launch` runs the command line."""

import sys

from hf_mhc.cli import main

sys.exit(main())
