"""The models: batched stages, and one coroutine per session. Internal."""
