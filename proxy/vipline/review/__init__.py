"""The review of pull requests: reading manifests as git keeps them, and comparing two revisions with no cluster."""
