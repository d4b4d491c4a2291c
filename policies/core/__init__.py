"""The policy contract and `build_policy`. Nothing here names an algorithm."""
