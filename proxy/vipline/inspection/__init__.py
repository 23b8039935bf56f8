"""The work of the commands that only look: what is wanted, and how the kernel or other objects differ from it."""
