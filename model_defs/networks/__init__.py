"""Neural networks and layers that are not particular to one model."""
