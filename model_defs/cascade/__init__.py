"""The default turn model: voice activity, Whisper, a small Llama and Piper."""
