"""Triton kernels. Their tensors are contiguous, and they compute in float32.

Triton reads annotations, so a tuple that grows in an unrolled loop cannot be given one for mypy.
"""

import os

# Triton 3.9 warns unless it is told, and later releases stop fusing multiplies with adds.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
