"""What every protocol shares: the port, WebSockets, authentication, limits and JSON."""
