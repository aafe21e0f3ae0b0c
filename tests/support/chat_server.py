"""A server of OpenAI's chat API on loopback, whose replies a test writes."""

import json
import select
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import PATIENCE

HANG = object()  # in a reply: send nothing more, until the client hangs up
DROP = object()  # in a reply: close the connection

# Qwen's way to write calls.
TOOL_TEMPLATE = """{% for t in tools or [] %}{{ t | tojson }}
{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def call(name, **arguments):
    """The deltas of a tool call, whose arguments come in two pieces."""
    text = json.dumps(arguments)
    first = {"index": 0, "id": "theirs", "type": "function", "function": {"name": name, "arguments": text[:5]}}
    return [{"tool_calls": [first]}, {"tool_calls": [{"index": 0, "function": {"arguments": text[5:]}}]}]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        reply = self.server.reply(body)
        status, reply = reply if isinstance(reply, tuple) else (200, reply)
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self._stream([reply] if isinstance(reply, str | bytes) else reply)

    def _stream(self, pieces):
        for piece in pieces:
            if piece is HANG:
                self.server.abandoned += len(select.select([self.connection], [], [], PATIENCE)[0])
            if piece is HANG or piece is DROP:
                return
            delta = {"content": piece} if isinstance(piece, str) else piece
            self.wfile.write(piece if isinstance(piece, bytes) else _event({"choices": [{"delta": delta}]}))
        self.wfile.write(_event({"choices": [{"delta": {}, "finish_reason": "stop"}]}))
        self.wfile.write(_event({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}))
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *arguments):
        pass


def _event(chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


class ChatServer(ThreadingHTTPServer):
    """`reply` takes a request's body. It returns text or a list of text, deltas and bytes, perhaps after a status."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()

    def reset(self):
        self.reply, self.requests, self.abandoned = lambda _: "Very well.", [], 0

    @property
    def chat(self):
        """The roles and texts of the last request, after its instructions."""
        return [(each["role"], each["content"]) for each in self.requests[-1]["messages"] if each["role"] != "system"]


@contextmanager
def chat_server():
    with ChatServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
