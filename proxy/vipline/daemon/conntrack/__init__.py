"""Ending flows that no longer follow their Service, and the settings of connection tracking."""
