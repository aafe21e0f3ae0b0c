"""Finds the caller's speech, and transcribes it."""
