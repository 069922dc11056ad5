"""Sweeps of small runs, and the scaling laws that predict a large one from them."""
