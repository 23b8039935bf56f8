"""The kernel's connection tracking: its settings, and ending UDP flows that go to the wrong place."""
