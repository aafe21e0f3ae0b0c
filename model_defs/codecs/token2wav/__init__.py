"""Step-Audio 2's codec, which MiniCPM-o speaks through: speech codes and a voice in, 24 kHz audio out."""
