"""Turning a function of tensors into generated C++ or a CUDA graph, and checking that against eager torch."""
