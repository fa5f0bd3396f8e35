"""The CPU back end: kernels in C, compiled for the local processor and checked at start."""
