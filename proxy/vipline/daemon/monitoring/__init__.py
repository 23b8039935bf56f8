"""What probes, load balancers and Prometheus ask the proxy."""
