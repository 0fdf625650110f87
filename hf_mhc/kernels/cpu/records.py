"""Record types in which some sizes are constants, so that the same source compiles to unrolled loops."""

from numba import types
from numba.core.base import BaseContext
from numba.core.datamodel.models import RecordModel
from numba.extending import lower_getattr, register_model

from hf_mhc.kernels.cpu.vectors import Builder, Value


class Fixed(types.Record):
    """A record type whose fields `n` and `is_bf16` are compile-time constants, also in its nested records."""

    def __init__(self, plain: types.Record, n: int, is_bf16: bool) -> None:
        fields = []
        for name, field in plain.fields.items():
            kind = Fixed(field.type, n, is_bf16) if isinstance(field.type, types.Record) else field.type
            fields.append((name, {"type": kind, "offset": field.offset}))
        super().__init__(fields, plain.size, plain.aligned)
        self.n, self.is_bf16 = n, is_bf16
        self.name = f"{plain.name} with {n}, {is_bf16}"

    @property
    def mangling_args(self) -> tuple[str, tuple[int, ...]]:
        # Numba's default name is a counter within one process, so two processes could cache different code under it.
        return "Fixed", (self.size, self.n, int(self.is_bf16))


register_model(Fixed)(RecordModel)


@lower_getattr(Fixed, "n")
def _n(context: BaseContext, builder: Builder, kind: Fixed, record: Value) -> Value:
    return context.get_constant(types.int64, kind.n)


@lower_getattr(Fixed, "is_bf16")
def _is_bf16(context: BaseContext, builder: Builder, kind: Fixed, record: Value) -> Value:
    return context.get_constant(types.int64, int(kind.is_bf16))
