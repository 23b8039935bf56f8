"""Failover and health checks: turning what clients' packets and our probes show into verdicts on endpoints.

`vipline.resolve.health` decides what a pool makes of a verdict. docs/failover.md draws the two state machines.
"""
