"""What every protocol shares: authentication, limits, JSON parsing and the form of errors."""
