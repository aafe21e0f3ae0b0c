"""The model `mimi`: the Mimi codec as a loopback."""
