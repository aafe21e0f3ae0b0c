"""Several copies of the server behind one port, on Ray Serve."""
