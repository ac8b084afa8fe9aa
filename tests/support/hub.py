"""A stand-in for the Hub on 127.0.0.1, with as much of its protocol as loading and one commit take."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROLES = {"Bearer hf_write": "write", "Bearer hf_read": "read"}


class Hub:
    def __init__(self):
        self.commits, self.branches, self.is_private = {}, {}, {}
        self.refuses_commits = False

    def commit(self, repository, files, branch="main"):
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in Path(files).iterdir()}
        name = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[name], self.branches[repository, branch] = files, name
        return name

    def files(self, repository):
        return self.commits.get(self.branches.get((repository, "main")), {})

    def answer(self, path, role, body):
        """The status, the content and the headers."""
        if found := re.fullmatch(r"/(\w+/[\w-]+)/resolve/([^/]+)/(.+)", path):
            commit = self.branches.get((found[1], found[2]), found[2])
            if commit not in self.commits:
                return 404, {}, {"X-Error-Code": "RevisionNotFound"}
            if (content := self.commits[commit].get(found[3])) is None:
                return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return 200, content, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if found := re.fullmatch(r"/api/models/(\w+/[\w-]+)/tree/main", path):
            return 200, [{"type": "file", "path": name, "size": 1, "oid": ""} for name in self.files(found[1])], {}
        if "/tree/" in path:
            return 200, [], {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if role is None:
            return 401, {"error": "Invalid token"}, {}
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "auth": {"accessToken": {"role": role}}}, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            if asked["organization"] != "me":
                return 403, {"error": "You may not write there"}, {}
            self.is_private.setdefault(
                f"me/{asked['name']}", asked.get("private") or asked.get("visibility") == "private"
            )
            return 200, {"url": f"{self.address}/me/{asked['name']}"}, {}
        repository, action = re.fullmatch(r"/api/models/(\w+/[\w-]+)/?(\w*).*", path).groups()
        if action == "auth":
            return (200, {}, {}) if repository.startswith("me/") else (403, {"error": "You may not write there"}, {})
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": each["path"], **modes} for each in json.loads(body)["files"]]}, {}
        if action != "commit":
            return 200, {"id": repository, "private": self.is_private.get(repository, False)}, {}
        if self.refuses_commits:
            return 403, {"error": "The storage is full"}, {}
        files = dict(self.files(repository))
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.commit(repository, files)
        return 200, {"commitUrl": f"{self.address}/{repository}/commit/{commit}", "commitOid": commit}, {}


@contextmanager
def running_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            role = ROLES.get(self.headers.get("Authorization"))
            status, content, headers = hub.answer(unquote(urlsplit(self.path).path), role, body)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for header in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield hub
        server.shutdown()
