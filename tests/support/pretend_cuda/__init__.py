"""A pretend CUDA device, so that the code for a GPU runs on a machine without one.

It catches tensors on the wrong device, synchronisation, reads that no stream order protects, and
TF32. It says nothing about speed, the real driver, or a GPU's own rounding.
"""

from contextlib import contextmanager

import pytest
import torch

from tests.support.pretend_cuda import kernels, streams, tensors

# Earlier releases forget the attributes of a storage, which is where a tensor's device is kept.
IS_POSSIBLE = torch.__version__ >= "2.6"


@contextmanager
def installed():
    with pytest.MonkeyPatch.context() as patch:
        streams.install(patch)
        kernels.install(patch)
        tensors.install(patch)
        with tensors.OnGpu():
            yield
