"""The CPU's fast path: kernels in C, compiled for the processor at hand and checked at start."""
