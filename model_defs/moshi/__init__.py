"""Moshi and PersonaPlex: a frame in and a frame out, every 80 ms."""
