"""Netfilter code that several backends share."""
