"""Whose a folder is, also on volumes that impose an owner and modes, as EFS access points and Azure Files do."""

import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)


class OwnFolder:
    """Another user's folder is refused: in a place like /tmp, whoever made it first could read and forge its files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._accepted: tuple[int, int, int] | None = None

    def claim(self) -> None:
        """Make it or check it, and close it to others if the volume allows. One `lstat` while nothing has changed."""
        with suppress(FileNotFoundError):
            if _access(self._path.lstat()) == self._accepted:
                return
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self._path.lstat()
        if status.st_uid != os.getuid() and status.st_uid != _imposed_owner(self._path):
            raise PermissionError(f"{self._path} belongs to another user, with id {status.st_uid}")
        if status.st_mode & stat.S_IRWXO:
            with suppress(OSError):  # such a volume may refuse it, or ignore it
                self._path.chmod(0o700)
            if (mode := stat.S_IMODE(self._path.stat().st_mode)) & stat.S_IRWXO:
                log.warning("%s is open to other users, since its volume keeps its mode at %o", self._path, mode)
        # What was checked, and not a second look, which could be at another folder. A new mode costs one more check.
        self._accepted = _access(status)


def _access(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_dev, status.st_uid, status.st_mode


def _imposed_owner(folder: Path) -> int | None:
    """The owner that the volume gives to this user's files, if that can be learned."""
    steps = folder, *folder.parents
    # Another user's link could lead from /tmp to a volume where everything is theirs.
    if any(step.is_symlink() and step.lstat().st_uid not in (0, os.getuid()) for step in steps):
        return None
    if os.statvfs(folder).f_flag & os.ST_RDONLY:
        return next(step for step in (folder.resolve(), *folder.resolve().parents) if step.is_mount()).stat().st_uid
    with suppress(PermissionError), tempfile.NamedTemporaryFile(dir=folder, prefix=".") as probe:
        return os.fstat(probe.fileno()).st_uid
    return None
