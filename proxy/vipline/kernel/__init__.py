"""The Linux interfaces that the core and the backends share: netlink, namespaces, routes and sysctls."""
