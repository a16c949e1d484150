"""Which of torch's kernels compute attention on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends import cuda

from clforget.models.fast.switch import patches_enabled


@contextmanager
def without_cudnn() -> Iterator[None]:
    """torch prefers cuDNN on recent GPUs. It makes a plan for each new shape, and every generated token brings one.

    A caller who has ruled out the plain kernel may have left no other, and keeps their choice.
    """
    before = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(before and not (patches_enabled() and cuda.math_sdp_enabled()))
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)
