"""The engine's process, and the client through which a worker's protocols reach it."""
