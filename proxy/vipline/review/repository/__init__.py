"""Manifests as teams keep them: plain files, kustomizations and charts, among the files of other tools.

Nothing here is ever programmed, so it passes over much that `run -f` refuses. It all may come from a stranger.
"""
