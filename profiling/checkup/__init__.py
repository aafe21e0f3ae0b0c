"""`antiphon check`: whether a checkpoint works, and which stage fails if it does not."""
