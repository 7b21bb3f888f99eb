"""The git repository that the loop works in."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seatrial.base import runner
from seatrial.base.errors import BadInput, CouldNotRun


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path = Path()) -> Repository:
        root = runner.attempt(["git", "-C", folder, "rev-parse", "--show-toplevel"])
        if root is None:
            raise BadInput("This is not a git repository. The research loop runs in one, such as Seatrial's clone.")
        return cls(Path(root.removesuffix("\n")))

    def git(self, *args: str) -> str:
        return runner.run(["git", *args], cwd=self.root).removesuffix("\n")

    def commit(self, name: str = "HEAD") -> str | None:
        try:
            return self.git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        except CouldNotRun:
            return None

    @property
    def branch(self) -> str:
        return self.git("branch", "--show-current")

    @property
    def private_folder(self) -> Path:
        """The folder inside .git, where no reset, clean or checkout reaches."""
        return self.root / self.git("rev-parse", "--git-common-dir") / "seatrial"

    def differing(self, *commits: str, paths: Sequence[str] = ()) -> list[str]:
        """List the files that differ between two commits, or between one and the working tree."""
        return self._names("diff", "--name-only", "--no-renames", "-z", *commits, "--", *paths)

    def untracked(self, paths: Sequence[str] = ()) -> list[str]:
        return self._names("ls-files", "--others", "--exclude-standard", "-z", "--", *paths)

    def write_patch(self, old: str, new: str, paths: Sequence[str], file: Path) -> None:
        options = ["--binary", "--no-ext-diff", "--no-color", "--src-prefix=a/", "--dst-prefix=b/"]
        self.git("diff", *options, f"--output={file.absolute()}", old, new, "--", *paths)

    def apply(self, old: str, new: str, paths: Sequence[str]) -> None:
        """Apply what changed between two commits to the index and the working tree."""
        with tempfile.TemporaryDirectory() as scratch:
            self.write_patch(old, new, paths, patch := Path(scratch, "patch"))
            self.git("apply", "--3way", str(patch))

    def _names(self, *args: str) -> list[str]:
        return [name for name in self.git(*args).split("\0") if name]
