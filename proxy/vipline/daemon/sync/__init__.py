"""The loop that keeps the kernel equal to what the tracker calls for."""
