"""Finds checkpoints, and reads their tensors."""
