"""Audio codecs that can serve more than one model."""
