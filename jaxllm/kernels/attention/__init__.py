"""Attention kernels, for training and for decoding."""
