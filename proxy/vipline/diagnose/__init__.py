"""Diagnosis of one node: `doctor`, `connections`, `preflight`, and comparing the kernel with what is desired."""
