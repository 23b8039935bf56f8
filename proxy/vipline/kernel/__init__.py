"""What the core and the backends need from Linux itself."""
