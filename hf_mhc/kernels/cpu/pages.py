"""Huge pages for large results. With small pages, the page faults can cost more than the kernel that fills them."""

import ctypes
import mmap
import sys

from torch import Tensor

from hf_mhc.kernels.types import Launch

_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def preferring_huge(launch: Launch, result: Tensor | None, index: int) -> Launch:
    """Return a launch that first asks Linux for huge pages if the result, whose address is at `index`, is large.

    NumPy does the same for its large arrays. If Linux refuses, the launch is only slower.
    """
    if _libc is None or result is None or result.nbytes < _HUGE_PAGE:
        return launch
    madvise = _libc.madvise
    size = result.nbytes

    def advise_and_launch(addresses: list[int], *records: object) -> None:
        skip = -addresses[index] % mmap.PAGESIZE
        madvise(ctypes.c_void_p(addresses[index] + skip), ctypes.c_size_t(size - skip), _MADV_HUGEPAGE)
        launch(addresses, *records)

    return advise_and_launch
