"""Diffusion Policy's replay buffers, in zarr."""
