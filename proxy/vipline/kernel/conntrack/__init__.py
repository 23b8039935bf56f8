"""Reading and editing the connection tracking table, over netlink."""
