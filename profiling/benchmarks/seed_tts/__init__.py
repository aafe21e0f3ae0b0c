"""The Seed-TTS benchmark: the speed and the word error rate of a model's speech."""
