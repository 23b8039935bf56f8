"""Settings, and how they are read from flags and from a KubeProxyConfiguration."""
