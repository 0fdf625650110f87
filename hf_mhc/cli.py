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
        # A plugin's options become flags.
        for name in early.plugin:
            plugins.load(name)
        args = arguments.parse(argv)
        # Standard output carries the result alone.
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
    if result is not None:
        _print(result if isinstance(result, str) else json.dumps(result) if args.json else _as_text(result))
    return 1 if isinstance(result, Failure) else 0


def _print(text: str) -> None:
    """A file or a pipe gets UTF-8, where Windows would choose a code page that lacks most characters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    print(text)


def _as_text(result: dict[str, Any] | list[dict[str, Any]]) -> str:
    if isinstance(result, dict):
        return "\n".join(f"{name}: {format(value, '.5g' * isinstance(value, float))}" for name, value in result.items())
    import pandas

    return str(pandas.DataFrame(result).to_string(index=False, float_format="{:.3f}".format))
