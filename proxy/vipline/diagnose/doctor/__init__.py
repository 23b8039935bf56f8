"""`vipline doctor`: what harms Service traffic on this node.

Each check is a function that takes the `Context` and yields findings and notes. `runner.py` lists and runs them.
"""
