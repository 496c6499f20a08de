"""Triton kernels and their torch references. Importing this package does not import Triton."""
