"""MaP-WAM: memory is read once for each segment, to make a plan, and an executor follows that plan."""

from dejavla.methods.mapwam.method import MaPWAM

METHOD = MaPWAM
