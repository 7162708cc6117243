"""The memory that this process holds, as its allocators count it.

Resident pages would not do. The kernel adds megabytes of them by itself when it gathers huge pages,
and a leak that fills the gaps left by earlier tests adds none.
"""

import ctypes
import gc
import sys

import pytest

_LARGEST_PYTHON_BLOCK = 512  # Python takes anything larger from malloc.
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


def held_bytes():
    """Good for differences only. Each of Python's small blocks counts as one of the largest."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        pytest.skip("counts allocated bytes with mallinfo2, which needs glibc 2.33")
    mallinfo2.restype = _Mallinfo2
    gc.collect()
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd + _LARGEST_PYTHON_BLOCK * sys.getallocatedblocks()
