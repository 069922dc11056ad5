"""Reinforcement learning: rollouts and their rewards."""
