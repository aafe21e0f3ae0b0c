"""The Python API: `Runtime` and `Session`, and the backend that they share with the server."""
