"""The `hf-mhc` command."""

import contextlib
import io
import json
import sys
from collections.abc import Sequence
from typing import Any

from hf_mhc.app import arguments, plugins
from hf_mhc.app.check_kernels import Failure


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as `hf-mhc` does with these arguments, and return its exit status."""
    early = arguments.early_parser().parse_known_args(argv)[0]
    try:
        # Plugins load before the arguments are parsed, because their options become flags.
        for name in early.plugin:
            plugins.load(name)
        args = arguments.parse(argv)
        # Whatever a command prints goes to standard error, so that standard output holds only the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = args.command(args)
    except KeyboardInterrupt:
        print("hf-mhc: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if early.traceback:
            raise
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
        print(f"hf-mhc: error: {kind}{error}", file=sys.stderr)
        return 1
    if isinstance(result, str):
        _print(result)
    elif result is not None:
        _print(json.dumps(result) if args.json else _as_text(result))
    return 1 if isinstance(result, Failure) else 0


def _print(text: str) -> None:
    """Print, in UTF-8 to a file or a pipe, for which Windows would choose a code page that lacks most characters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    print(text)


def _as_text(result: dict[str, Any] | list[dict[str, Any]]) -> str:
    if isinstance(result, dict):
        shown = {name: f"{value:.5g}" if isinstance(value, float) else value for name, value in result.items()}
        return "\n".join(f"{name}: {value}" for name, value in shown.items())
    import pandas

    return str(pandas.DataFrame(result).to_string(index=False, float_format="{:.3f}".format))
