"""The engine: the thread that runs stages in batches, and what it sets up on a device."""
