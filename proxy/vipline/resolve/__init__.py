"""Traffic policy, decided once: from Kubernetes objects to the frontends that backends translate."""
