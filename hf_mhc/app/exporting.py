"""`hf-mhc export`: write a model for another runtime, and keep it only if it agrees with PyTorch."""

import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hf_mhc.app import output

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The exported PyTorch model, and the largest error in the export's log-probabilities.
Written = tuple["PreTrainedModel", float]


def _load(source: str) -> "PreTrainedModel":
    from hf_mhc.app import pretrained
    from hf_mhc.integrations.peft import merging

    return merging.merged(pretrained.load_any(source, dtype="float32"))


def _write_onnx(source: str, folder: Path) -> Written:
    from hf_mhc.app import pretrained
    from hf_mhc.integrations import onnx

    if pretrained.needs_vision(source):
        raise ValueError(f"{source!r} takes images, and this export is for text. Use Transformers' OnnxExporter.")
    onnx.export(model := _load(source), folder)
    return model, onnx.check(model, folder)


def _write_mlx(source: str, folder: Path) -> Written:
    import torch

    from hf_mhc.app import pretrained
    from hf_mhc.integrations import mlx
    from hf_mhc.integrations.peft.adapter_files import describe_base
    from hf_mhc.modeling import MHCConfig

    if not pretrained.has_mhc(source):
        raise ValueError(f"{source!r} has no mHC. Use mlx_lm.convert for a plain model.")
    mlx.refuse_family(pretrained.model_type(source))
    # A model keeps its dtype. An adapter is exported in fp32, since merging it would lose digits in its base's dtype.
    dtype = MHCConfig.from_pretrained(source).dtype if describe_base(source, {}) is None else None
    mlx.export(model := _load(source), folder, dtype or torch.float32)
    return model, mlx.check(model, folder)


class _Format(NamedTuple):
    runtime: str
    packages: dict[str, str]  # For each module that the export imports, the package to install.
    write: Callable[[str, Path], Written]


_FORMATS = {
    "onnx": _Format("ONNX Runtime", {name: name for name in ("onnx", "onnxscript", "onnxruntime")}, _write_onnx),
    "mlx": _Format("MLX", {"mlx_lm": "mlx-lm", "mlx": "'mlx[cpu]'" if sys.platform == "linux" else "mlx"}, _write_mlx),
}


def export(source: str, out: Path, format_name: str, overwrite: bool) -> str:
    """Export `source` into `out`, and return a message with the export's error against PyTorch."""
    runtime, packages, write = _FORMATS[format_name]
    output.refuse_occupied(out, overwrite)
    is_export = (out / "mlx_mhc.py").is_file() and (out / output.LEDGER).is_file()
    if not is_export and any((out / name).is_file() for name in output.CONFIG_FILES):
        raise ValueError(f"{str(out)!r} holds a model, which the export would replace. Choose another folder.")
    if missing := [package for module, package in packages.items() if not importlib.util.find_spec(module)]:
        raise ValueError(f"The export needs {', '.join(missing)}. Run: pip install {' '.join(missing)}")
    from hf_mhc.app import pretrained
    from hf_mhc.integrations.hub import local_paths

    pretrained.has_mhc(source)  # This raises a clear error if `source` is not a model, which the tokenizer would not.
    tokenizer = pretrained.load_tokenizer(source)
    with output.locked(out), tempfile.TemporaryDirectory(prefix=output.SCRATCH, dir=out) as name:
        model, error = write(source, Path(name))
        with output.staged(out, replaces_result=True) as scratch:
            for path in Path(name).iterdir():
                path.replace(scratch / path.name)
            tokenizer.save_pretrained(scratch)
            model.generation_config.save_pretrained(scratch)
            local_paths.remove_from(scratch)
    return f"Saved to {out}. {runtime} gives PyTorch's tokens, with log-probabilities within {error:.1g}."
