"""MiniCPM-o 4.5 in native duplex: once a second it listens, decides, and may speak."""
