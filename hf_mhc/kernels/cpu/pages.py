"""Fresh memory faults once a page, which for new streams can cost more than the kernel that fills them."""

import ctypes
import mmap
import sys

from torch import Tensor

_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def prefer_huge(tensor: Tensor | None) -> None:
    """Ask Linux for huge pages, as NumPy does for its large arrays. A refusal changes nothing."""
    if _libc and tensor is not None and tensor.nbytes >= _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip), _MADV_HUGEPAGE)
