"""The server. Sockets live in one process, and the engine in a worker process, which alone imports torch."""
