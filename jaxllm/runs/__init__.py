"""Run directories, checkpoints, metrics and reports."""
