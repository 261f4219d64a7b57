"""CPU kernels, written as explicit vector loops in TIR.

Each module has a frozen description of a kernel's shapes and types, and a function that writes the kernel.
Weights, scales and zero points are arguments, so layers and plans that differ only in those share a kernel.
"""
