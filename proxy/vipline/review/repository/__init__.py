"""Reading manifests as teams keep them: plain files, kustomizations and charts, among the files of other tools.

These objects are never programmed, so much that `run -f` refuses is skipped. Every file is untrusted input.
"""
