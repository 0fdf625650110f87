"""Fresh memory faults once a page, which for new streams can cost more than the kernel that fills them."""

import ctypes
import mmap
import sys

from torch import Tensor

from hf_mhc.kernels.types import Launch

_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def preferring_huge(launch: Launch, result: Tensor | None, index: int) -> Launch:
    """Let a launch first ask Linux for huge pages for a large result, whose address is at `index`.

    NumPy does the same for its large arrays. A refusal changes nothing.
    """
    if _libc is None or result is None or result.nbytes < _HUGE_PAGE:
        return launch
    madvise, size = _libc.madvise, result.nbytes

    def advise_and_launch(addresses: list[int], *records: object) -> None:
        skip = -addresses[index] % mmap.PAGESIZE
        madvise(ctypes.c_void_p(addresses[index] + skip), ctypes.c_size_t(size - skip), _MADV_HUGEPAGE)
        launch(addresses, *records)

    return advise_and_launch
