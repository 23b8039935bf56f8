"""`vipline doctor` and `vipline connections`: what is wrong with this node, and where its traffic goes.

Each check is a function that takes the `Scene` and yields findings and notes. None of them changes anything.
"""
