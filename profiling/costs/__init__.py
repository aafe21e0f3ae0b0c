"""Calls per GPU without a GPU: counted operations, upper bounds and a simulation."""
