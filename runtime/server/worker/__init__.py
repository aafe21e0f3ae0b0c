"""The worker process, which holds the engine, and the client through which protocols reach it."""
