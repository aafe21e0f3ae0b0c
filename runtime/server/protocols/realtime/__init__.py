"""/v1/realtime: OpenAI's Realtime protocol, and vllm-omni's duplex dialect of it."""
