"""XR-1: codes that vision and motion share, learned across robots and from video without actions."""

from dejavla.methods.xr1.method import XR1

METHOD = XR1
