"""A stand-in for the Hub on loopback: as much of its protocol as pushing and loading a model use."""

import base64
import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub

_REPO = r"([\w.-]+/[\w.-]+?)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.large_files = {}
        self.gated, self.private = set(), set()
        self.other_branches = {}  # The files, by repository and branch.
        self.outage = None  # Takes a request's method and path, and may give a status to answer with.
        self.is_read_only = False

    def client_environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_DISABLE_XET": 1, "HF_TOKEN": "hf_standin"}

    def files(self, repo, revision="main"):
        """`revision` is a branch, or the commit at its tip."""
        for (holder, branch), files in self.other_branches.items():
            if holder == repo and revision in (branch, _commit_of(files)):
                return files
        return self.repos[repo]

    def has_revision(self, repo, revision):
        is_commit = re.fullmatch("[0-9a-f]{40}", revision)
        return revision in ("main", "refs") or is_commit or (repo, revision) in self.other_branches

    def revision(self, repo, revision="main"):
        return _commit_of(self.files(repo, revision))


def _commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


@contextlib.contextmanager
def serve():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


@contextlib.contextmanager
def in_this_process(cache):
    """The stand-in, as the Hub of the libraries that are already imported."""
    with serve() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with (
            mock.patch.multiple(huggingface_hub.constants, **settings),
            mock.patch.object(huggingface_hub.hf_api.api, "endpoint", hub.url),
            mock.patch("transformers.utils.hub._hf_api", None, create=True),
            mock.patch.dict(os.environ, HF_TOKEN="hf_standin", HF_HUB_OFFLINE="0"),
        ):
            yield hub


class _Handler(BaseHTTPRequestHandler):
    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.outage and self.server.outage(self.command, self.path):
            return self.reply({}, status)
        # Data sets are served as models are.
        path = unquote(urlsplit(self.path).path).replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        named = re.search(r"/(?:commit|tree|paths-info|revision|resolve)/([^/]+)", path)
        self.branch = named[1] if named else "main"
        for pattern, answer in {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.reply({}),
            f"/api/models/{_REPO}/preupload/.+": self.preupload,
            f"/api/models/{_REPO}/commit/.+": self.commit,
            f"/api/models/{_REPO}/branch/(.+)": self.create_branch,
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
                if _REPO in pattern and not self.server.has_revision(match[1], self.branch):
                    return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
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
        if repo not in self.server.repos and (request.get("private") or request.get("visibility") == "private"):
            self.server.private.add(repo)
        self.server.repos.setdefault(repo, {})
        self.reply({"url": f"{self.server.url}/{repo}"})

    def create_branch(self, repo, branch):
        if branch != "main":
            self.server.other_branches.setdefault((repo, branch), dict(self.server.repos[repo]))
        self.reply({})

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
        files = self.server.files(repo, self.branch)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        revision = self.server.revision(repo, self.branch)
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{revision}", "commitOid": revision})

    def tree(self, repo):
        asked = parse_qs(self.body.decode()).get("paths")
        files = [
            (path, content)
            for path, content in self.server.files(repo, self.branch).items()
            if not asked or path in asked
        ]
        self.reply([{"type": "file", "path": p, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for p, c in files])

    def info(self, repo):
        siblings = [{"rfilename": path} for path in self.server.files(repo, self.branch)]
        about = {"id": repo, "sha": self.server.revision(repo, self.branch), "private": repo in self.server.private}
        self.reply(about | {"siblings": siblings, "tags": []})

    def download(self, repo, path):
        headers = {"X-Repo-Commit": self.server.revision(repo, self.branch)}
        if path not in self.server.files(repo, self.branch):
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        content = self.server.files(repo, self.branch)[path]
        headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(content[int(part[1]) : int(part[2] or len(content)) + 1], 206, headers)
        return self.reply(content, headers=headers)

    def log_message(self, *args):
        pass
