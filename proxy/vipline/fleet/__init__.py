"""Asking the proxies of a whole cluster through kubectl, and comparing their answers. It runs on any workstation."""
