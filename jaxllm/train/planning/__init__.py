"""Fits the train step to the devices' memory."""
