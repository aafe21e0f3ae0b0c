"""The wire protocols. Each translates between its own messages and a `RemoteSession`."""
