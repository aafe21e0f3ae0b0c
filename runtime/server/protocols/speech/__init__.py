"""Text to speech: a REST route, and a WebSocket for text that arrives a little at a time."""
