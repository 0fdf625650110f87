"""Write a long run's rows as they come, so that an interruption loses none."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas


def write_rows(rows: Iterable[dict[str, Any]], path: Path, float_format: str) -> pandas.DataFrame:
    so_far = []
    for row in rows:
        so_far.append(row)
        pandas.DataFrame(so_far).to_csv(path, index=False, float_format=float_format)
    return pandas.DataFrame(so_far)
