"""`hf-mhc check-kernels`: compare the backend in use with the reference, on this machine's device."""

import argparse
import importlib.metadata
import platform

from hf_mhc import options

_WIDTH_ON_A_GPU = 2048
_WIDTH_ON_A_CPU = 96  # This is small enough for Triton's interpreter.
_PACKAGES = ("triton", "numba", "hf-mhc")


class Failure(str):
    """A result that is printed like any other, and makes the exit status 1."""


def check_kernels(args: argparse.Namespace) -> str:
    """Return a report for each dtype, as a `Failure` if a kernel raises or differs from the reference."""
    import torch

    from hf_mhc.kernels import dispatch, selfcheck

    try:
        device = torch.device(args.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        device = torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            f"PyTorch cannot use the device {args.device!r}. Choose another, or leave out --device."
        ) from error
    n = args.expansion_rate or options.defaults(args.connection)["expansion_rate"]
    width = args.width or (_WIDTH_ON_A_GPU if device.type == "cuda" else _WIDTH_ON_A_CPU)
    name = platform.machine()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        name = f"{gpu.name}, capability {gpu.major}.{gpu.minor}"
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    others = {"CUDA": torch.version.cuda, "HIP": torch.version.hip} | {each: _version(each) for each in _PACKAGES}
    versions |= {each: version for each, version in others.items() if version}
    lines = [f"device: {device} ({name})", "versions: " + ", ".join(map(" ".join, versions.items()))]
    checked = failed = 0
    for dtype in (getattr(torch, each) for each in args.dtype):
        case = selfcheck.Case(device, dtype, n, width, n * n, reads_whole=n == 1)
        if args.connection == "grouped":
            case = case._replace(mixing_logits=2 * n, has_sinkhorn=False, is_grouped=True)
        backend = dispatch.candidate(torch.empty((0, n, width), dtype=dtype, device=device), case.mixing_logits)
        lines += ["", f"{case}, with the backend {backend}"]
        if backend == "reference":
            lines.append("  No kernels run here, so there is nothing to check.")
            continue
        try:
            results = [(each.is_good, str(each)) for each in selfcheck.compare(backend, case)]
        except Exception as error:
            if args.traceback:
                raise
            results = [(False, f"{type(error).__name__}: {error}")]
        lines += [f"  {'ok    ' if is_good else 'FAILED'} {text}" for is_good, text in results]
        checked += 1
        if not all(is_good for is_good, _ in results):
            failed += 1
    if failed:
        remedy = f"Set {dispatch.BACKEND_VARIABLE}=reference, and report this output."
        return Failure("\n".join([*lines, "", f"The kernels failed in {failed} of {checked} dtypes. {remedy}"]))
    return "\n".join([*lines, "", "The kernels agree with the reference."] if checked else lines)


def _version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)
