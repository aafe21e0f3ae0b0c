"""A Hugging Face hub on loopback, which serves folders as repositories."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "503e754" + "0" * 33


@contextmanager
def hub(repositories):
    """Yields the server. Its `url` is for HF_ENDPOINT, and `fetched` lists the files that it has sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.lstrip("/").partition("/resolve/")
            revision, _, name = rest.partition("/")
            if repository not in repositories:
                return self.answer(404, {"X-Error-Code": "RepoNotFound"})
            if revision != "main" and not COMMIT.startswith(revision):
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            if not (path := repositories[repository] / name).is_file():
                return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            server.fetched += [name] * (self.command == "GET")
            data = path.read_bytes()
            return self.answer(200, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}, data)

        do_GET = do_HEAD

        def answer(self, status, headers, data=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.fetched = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
