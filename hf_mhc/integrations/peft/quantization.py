"""Connections on a quantised base."""

from collections.abc import Iterable

from torch import Tensor, nn


class _HeldInFp32(nn.Parameter):
    """A parameter that ignores `p.data = p.data.to(dtype)`, by which TRL casts what trains on a quantised base."""

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.dtype == self.dtype or value.shape != self.shape or value.device != self.device:
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def hold_in_fp32(parameters: Iterable[nn.Parameter]) -> None:
    """Make these parameters keep their dtype when a cast is assigned to their `data`."""
    for parameter in parameters:
        if type(parameter) is nn.Parameter:
            parameter.__class__ = _HeldInFp32
