"""HDF5 as robomimic, LIBERO, Isaac Lab, ALOHA and RoboTwin write it."""
