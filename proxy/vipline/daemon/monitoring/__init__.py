"""Health endpoints, Prometheus metrics and Kubernetes Events."""
