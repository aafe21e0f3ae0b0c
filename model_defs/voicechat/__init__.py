"""NVIDIA Nemotron VoiceChat: a frame in and a frame out, every 80 ms, with tool calls."""
