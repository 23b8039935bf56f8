"""What this node's clients meet, read from conntrack and from a packet capture, for `connections` and `doctor`.

It all runs in the command's own process, so it costs the proxy nothing and delays no sync.
"""
