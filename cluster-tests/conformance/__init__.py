"""Kubernetes' own end-to-end tests of Services. They are those of 1.20, the last whose whole source is in Debian."""
