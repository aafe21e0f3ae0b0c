"""Audio in and out: resampling, files, streaming encoders and the sound card."""
