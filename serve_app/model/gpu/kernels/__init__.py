"""Triton kernels. Their tensors are contiguous, and they compute in float32."""

import os

# Triton 3.9 warns unless it is told, and later releases stop fusing multiplies with adds.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
