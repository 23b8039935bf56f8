"""The backends that ship with vipline. The core finds them through entry points."""
