"""What the kernels share: the choice of back end, tuning, checking, and small Triton functions."""
