"""A stand-in for the Hub on loopback: as much of its protocol as pushing and loading a model use."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_REPO = r"([\w.-]+/[\w.-]+?)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.large_files = {}
        self.gated = set()
        self.is_read_only = False

    def client_environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_DISABLE_XET": 1, "HF_TOKEN": "hf_standin"}

    def revision(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()


@contextlib.contextmanager
def serve():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # Data sets are served as models are.
        path = unquote(urlsplit(self.path).path).replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        for pattern, answer in {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.reply({}),
            f"/api/models/{_REPO}/preupload/.+": self.preupload,
            f"/api/models/{_REPO}/commit/.+": self.commit,
            f"/api/models/{_REPO}/(?:tree|paths-info)/[^/]+": self.tree,
            f"/api/models/{_REPO}(?:/revision/.+)?": self.info,
            f"/{_REPO}.git/info/lfs/objects/batch": self.batch,
            "/large/(.+)": self.store,
            f"/{_REPO}/resolve/[^/]+/(.+)": self.download,
        }.items():
            if match := re.fullmatch(pattern, path):
                if self.server.is_read_only and self.command == "POST":
                    return self.reply({}, 403)
                if _REPO in pattern and match[1] in self.server.gated:
                    return self.reply({}, 403, {"X-Error-Code": "GatedRepo"})
                if _REPO in pattern and match[1] not in self.server.repos:
                    return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return answer(*match.groups())
        return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = do_PUT = route

    def reply(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create(self):
        request = json.loads(self.body)
        repo = f"{request.get('organization') or 'tester'}/{request['name']}"
        self.server.repos.setdefault(repo, {})
        self.reply({"url": f"{self.server.url}/{repo}"})

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".bin")) else "regular" for path in paths}
        self.reply({"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/large/{item['oid']}"}}
        self.reply({"objects": objects})

    def store(self, oid):
        self.server.large_files[oid] = self.body
        self.reply({})

    def commit(self, repo):
        files = self.server.repos[repo]
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        revision = self.server.revision(repo)
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{revision}", "commitOid": revision})

    def tree(self, repo):
        asked = parse_qs(self.body.decode()).get("paths")
        files = [(path, content) for path, content in self.server.repos[repo].items() if not asked or path in asked]
        self.reply([{"type": "file", "path": p, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for p, c in files])

    def info(self, repo):
        siblings = [{"rfilename": path} for path in self.server.repos[repo]]
        self.reply({"id": repo, "sha": self.server.revision(repo), "siblings": siblings, "tags": []})

    def download(self, repo, path):
        headers = {"X-Repo-Commit": self.server.revision(repo)}
        if path not in self.server.repos[repo]:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        content = self.server.repos[repo][path]
        headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(content[int(part[1]) : int(part[2] or len(content)) + 1], 206, headers)
        return self.reply(content, headers=headers)

    def log_message(self, *args):
        pass
