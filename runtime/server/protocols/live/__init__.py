"""/v1/live/sessions: OpenAI's Live protocol, which has audio both ways and no turns."""
