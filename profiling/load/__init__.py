"""Simulated live callers, for a model in this process or behind a URL, and the search for how many it holds."""
