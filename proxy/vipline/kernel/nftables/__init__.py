"""The nf_tables netlink protocol, for the backends and for `doctor`. The constants are those of nf_tables.h."""
