"""Running an update or an action: in eager torch, as generated C++, or as a CUDA graph."""
