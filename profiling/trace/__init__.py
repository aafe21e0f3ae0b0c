"""Profiles from Nsight Systems or from torch."""
