"""Stores the objects, and hands out only what changed. Its cost follows the change, never the cluster's size."""

from vipline.tracker.inputs import Inputs
from vipline.tracker.tracker import Delta, Tracker

__all__ = ["Delta", "Inputs", "Tracker"]
