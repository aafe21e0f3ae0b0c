"""Several copies of the server behind one port. Ray places them, and HAProxy carries the calls."""
