"""The Triton kernels. They take contiguous tensors, and compute in float32.

Triton evaluates annotations, so a tuple that grows in an unrolled loop cannot be annotated for
mypy.
"""

import os

# Without this, Triton 3.9 warns, and later releases stop fusing multiplies with adds.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
