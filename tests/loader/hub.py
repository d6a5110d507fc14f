"""A model hub on loopback, for the real client. Its one repository has a folder for each commit."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME = "someone/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.downloads = {}, []
        self.stale = None  # a commit that is gone, but is still listed as the branch's
        self.after_download = lambda name: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, folder):
        self.main = hashlib.sha1(bytes(folder)).hexdigest()
        self.commits[self.main] = {file.name: file.read_bytes() for file in folder.iterdir()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/(\w+)(?:/(.+))?)?"
        if not (found := re.fullmatch(route, urlsplit(self.path).path)):
            return self._send(b"", 404)
        kind, revision, name = found.groups()
        if self.server.stale and revision == self.server.stale:
            return self._send(b"", 404)
        commit = revision if revision in self.server.commits else self.server.main
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        listed = [
            {"type": "file", "path": n, "rfilename": n, "size": len(data), "oid": _digest(data)}
            for n, data in files.items()
        ]
        if kind != "resolve":
            about = {"id": NAME, "sha": self.server.stale or commit, "siblings": listed}
            return self._send(json.dumps(listed if kind == "tree" else about).encode())
        if name not in files:
            return self._send(b"", 404, headers | {"X-Error-Code": "EntryNotFound"})
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(files[name][int(part[1]) : int(part[2]) + 1], 206)
        if self.command == "GET":
            self.server.downloads.append(name)
            self.server.after_download(name)
        self._send(files[name], 200, headers | {"ETag": f'"{_digest(files[name])}"'})

    do_HEAD = do_GET

    def _send(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
