"""A repository on the Hub, as one push reads and changes it."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError

from hf_mhc.integrations.hub.local_paths import PathFilter


@dataclass(frozen=True)
class Destination:
    """The arguments of Transformers' `push_to_hub` that say where a commit goes, and what it is called."""

    repo_id: str
    private: bool | None = None
    token: bool | str | None = None
    revision: str | None = None
    create_pr: bool = False
    commit_message: str | None = None
    commit_description: str | None = None


class Repository:
    """The repository of a destination. The constructor creates it, and refuses a private push to a public one."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.api = HfApi(token=destination.token)
        self.name = self.api.create_repo(destination.repo_id, private=destination.private, exist_ok=True).repo_id
        if destination.private and not self.api.repo_info(self.name).private:
            raise ValueError(
                f"The repository {self.name!r} is public, and this push is private, so nothing was sent. "
                "Make it private in its settings, or choose another name."
            )
        self.paths = PathFilter(functools.cache(lambda name, kind: self.api.repo_exists(name, repo_type=kind)))
        self.is_new_branch = False
        try:
            self.files = self.api.list_repo_files(self.name, revision=destination.revision)
        except RevisionNotFoundError:
            if not self._may_create_branch():
                raise
            # The branch will start as a copy of the main one.
            self.is_new_branch = True
            self.files = self.api.list_repo_files(self.name)

    def read(self, name: str) -> bytes:
        """Download one of `files`, and return its content."""
        revision = None if self.is_new_branch else self.destination.revision
        return Path(self.api.hf_hub_download(self.name, name, revision=revision)).read_bytes()

    def without_paths(self, folder: Path, names: Iterable[str]) -> dict[str, Path | bytes]:
        """Return what to send under each name: the file itself, or its content without local paths."""
        return {name: self.paths.content(folder / name) or folder / name for name in names}

    def commit(self, files: Mapping[str, Path | bytes], removed: Sequence[str]) -> CommitInfo:
        """Print what changes, and make the change in one commit."""
        where = self.destination
        lines = [f"Pushing to {self.name}, on {where.revision}:" if where.revision else f"Pushing to {self.name}:"]
        lines += [f"  {name}" for name in sorted(files)]
        if removed:
            lines += ["Removing there what would load in their place:", *(f"  {name}" for name in removed)]
        print(*lines, sep="\n", file=sys.stderr)
        if where.revision and self._may_create_branch():
            self.api.create_branch(self.name, branch=where.revision, exist_ok=True)
        return self.api.create_commit(
            self.name,
            [*(CommitOperationAdd(name, files[name]) for name in sorted(files)), *map(CommitOperationDelete, removed)],
            commit_message=where.commit_message or "Upload mHC model",
            commit_description=where.commit_description,
            revision=where.revision,
            create_pr=where.create_pr,
        )

    def _may_create_branch(self) -> bool:
        # The author of a pull request may lack the permission to create a branch.
        return not self.destination.create_pr and not (self.destination.revision or "").startswith("refs/pr/")
