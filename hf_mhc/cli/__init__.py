"""The `hf-mhc` command."""

import contextlib
import json
import sys
from collections.abc import Sequence

import pandas

from hf_mhc.cli.arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first flag.
    if rest and ("overrides" not in args or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    try:
        # Standard output carries the result alone.
        with contextlib.redirect_stdout(sys.stderr):
            result = args.command(args)
    except KeyboardInterrupt:
        print("hf-mhc: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if args.traceback:
            raise
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
        print(f"hf-mhc: error: {kind}{error}", file=sys.stderr)
        return 1
    if result is None:
        pass
    elif isinstance(result, str):
        print(result)
    elif args.json:
        print(json.dumps(result))
    elif isinstance(result, list):
        print(pandas.DataFrame(result).to_string(index=False, float_format="{:.3f}".format))
    else:
        for name, value in result.items():
            print(f"{name}: {value:.5g}" if isinstance(value, float) else f"{name}: {value}")
    return 0
