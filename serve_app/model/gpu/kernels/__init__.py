"""The Triton kernels. They take contiguous tensors, and compute in float32.

Some of these files turn off mypy's `assignment` error. A tuple that grows in an unrolled loop would
need a type annotation, which Triton would try to evaluate.
"""

import os

# Without this, Triton 3.9 warns, and later releases stop fusing multiplies with adds.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
