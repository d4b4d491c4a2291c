"""Turns a function of tensors into C++.

`recording` runs it once and notes each operation as `steps`, by the rules in `operations` and `expansions`. `pruning`
drops the needless ones, `loops` fuses the rest and writes their source, `building` compiles it, and `program` lays out
the memory and runs the result.
"""
