"""NVIDIA EasyMagpie: speech from text that is still arriving."""
