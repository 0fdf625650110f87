"""`python -m hf_mhc`, which is how `accelerate launch` starts the command."""

import sys

from hf_mhc.cli import main

sys.exit(main())
