"""Devices and hosts: their discovery, their coordination, and the sharding of arrays."""
