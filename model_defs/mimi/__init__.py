"""Mimi, the codec of Moshi and PersonaPlex: 80 ms of 24 kHz audio to 8 codes, and back."""
