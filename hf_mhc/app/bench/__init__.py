"""What mHC costs in time and memory."""

from collections.abc import Callable

from hf_mhc.app.bench import model, native, sublayer
from hf_mhc.app.bench.measure import Figure
from hf_mhc.app.bench.settings import Settings

BENCHMARKS: dict[str, Callable[[Settings], list[Figure]]] = {
    "train": model.training_step,
    "prefill": model.prefill,
    "decode": model.decoding,
    "memory": model.memory,
    "sublayer": lambda settings: (native.connections if settings.is_native else sublayer.sublayer)(settings),
    "scaling": sublayer.scaling,
}

__all__ = ["BENCHMARKS", "Figure", "Settings"]
