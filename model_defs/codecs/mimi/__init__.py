"""Mimi, the streaming codec of Moshi and PersonaPlex."""
