"""Makes a process the one trainer of a run folder."""

import errno
import fcntl
import time
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease

from ostro.progress import if_slow

LOCK = ".lock"
LEASE = ".lease"
LEASE_SECONDS = 120.0  # longer than a network file system may take to show a change
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire(folder: Path) -> BaseFileLock:
    """Raises `filelock.Timeout` if another process has it.

    A dead process's flock lapses at once. Where the file system has none, the lock is a lease that its holder keeps
    renewing, and a job that was killed on another machine is waited out.
    """
    lock: BaseFileLock = FileLock(folder / LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=1)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # A lapse alone does no harm. A job that takes the folder meanwhile stops this one, in `check_writer`.
        lock = SoftFileLease(folder / LEASE, lease_duration=LEASE_SECONDS, on_compromise=lambda _: None)
        with if_slow(f"{folder} is locked. Waiting {LEASE_SECONDS:g} s to see whether that job is still alive."):
            lock.acquire(timeout=1.5 * LEASE_SECONDS)
    return lock


def is_held(folder: Path) -> bool:
    """Writes nothing, and takes the lock for so short a time that a launch which wants it only waits."""
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        lease = folder / LEASE
        return lease.exists() and time.time() - lease.stat().st_mtime < LEASE_SECONDS
    return False
