"""The server: a supervisor, worker processes that hold the sockets, and the engine's, which alone imports torch."""
