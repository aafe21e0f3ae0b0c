"""Piper: a VITS voice that streams."""
