"""Files and archives, in and out of a machine, with none of its own programs, which it may have replaced."""

# pathlib would drop the final slash of a path, and is several times slower.
# ruff: noqa: PTH101, PTH102, PTH103, PTH106, PTH108, PTH110, PTH112, PTH113, PTH115, PTH123, PTH208, PTH211

import contextlib
import errno
import os
import shutil
import signal
import stat
import tarfile
from typing import IO

_OPAQUE = "user.overlay.opaque"  # Marks a system folder that was deleted and made anew.


def run(verb: str, paths: list[str], most_bytes: int) -> None:
    """Data comes on standard input, and leaves on standard output. A sparse file may claim any size."""
    with open(0, "rb", closefd=False) as stdin, open(1, "wb", closefd=False) as stdout:
        if verb == "read":
            _check_is_file(paths[0])
            with open(paths[0], "rb") as file:
                _check_room(most_bytes - os.fstat(file.fileno()).st_size)
                shutil.copyfileobj(file, stdout)
        elif verb == "write":
            _make_parent(paths[0])
            with open(paths[0], "wb") as file:
                shutil.copyfileobj(stdin, file)
        elif verb == "unpack":
            extract(stdin)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGSTOP)  # So that all is of one moment. Process 1 wakes them.
            _pack(paths, stdout, most_bytes)


def _check_is_file(path: str) -> None:
    """A pipe or a device might never end."""
    if not os.path.isfile(path) and not os.path.isdir(path) and os.path.exists(path):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))


def _check_room(room: int) -> None:
    if room < 0:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))


def _pack(paths: list[str], stream: IO[bytes], room: int) -> None:
    """Each name once, and a folder before what it holds, so no member lies behind a link."""
    first_names: dict[tuple[int, int], str] = {}
    waiting = paths[::-1]
    with tarfile.open(fileobj=stream, mode="w|") as tar:
        while waiting:
            member = tarfile.TarInfo(path := waiting.pop())
            try:
                found = os.lstat(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            member.mode, member.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
            kind = stat.S_IFMT(found.st_mode)
            if kind == stat.S_IFREG:
                first = (
                    first_names.setdefault((found.st_dev, found.st_ino), path) if found.st_nlink > 1 else path
                )
                if first == path:
                    member.size = found.st_size
                    _check_room(room := room - member.size)
                    with open(path, "rb") as file:
                        tar.addfile(member, file)
                    continue
                member.type, member.linkname = tarfile.LNKTYPE, first
            elif kind == stat.S_IFDIR:
                member.type = tarfile.DIRTYPE
                waiting += [f"{path}/{name}" for name in sorted(os.listdir(path), reverse=True)]
                with contextlib.suppress(OSError):
                    member.pax_headers = {_OPAQUE: os.getxattr(path, _OPAQUE)[:1].decode(errors="replace")}
            elif kind == stat.S_IFLNK:
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            elif kind == stat.S_IFIFO:
                member.type = tarfile.FIFOTYPE
            elif kind == stat.S_IFCHR and not found.st_rdev:  # How an overlay marks a deleted file.
                member.type = tarfile.CHRTYPE
            else:
                continue
            tar.addfile(member)


def extract(stream: IO[bytes]) -> None:
    """Into the working folder. As with GNU tar, a member takes the place of a file or link of its name."""
    folders = []
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            path = member.name
            _make_parent(path)
            if not _clear(path, keep_folder=member.isdir()):
                _make(tar, member)
            if member.isdir():
                folders.append(member)
            elif not member.islnk():
                _stamp(member)
    for member in folders:  # Last, as filling a folder changes its time.
        _stamp(member)


def _make_parent(path: str) -> None:
    if (folder := path.rpartition("/")[0]) and not os.access(folder, os.F_OK):
        os.makedirs(folder)


def _clear(path: str, *, keep_folder: bool) -> bool:
    """Say whether a folder was kept."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        if keep_folder:
            return True
        os.rmdir(path)
    return False


def _make(tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
    if member.isdir():
        os.mkdir(member.name)
        if _OPAQUE in member.pax_headers:
            os.setxattr(member.name, _OPAQUE, member.pax_headers[_OPAQUE].encode())
    elif member.issym():
        os.symlink(member.linkname, member.name)
    elif member.islnk():
        os.link(member.linkname, member.name, follow_symlinks=False)
    elif member.isdev():
        kind = stat.S_IFIFO if member.isfifo() else stat.S_IFCHR if member.ischr() else stat.S_IFBLK
        os.mknod(member.name, kind, os.makedev(member.devmajor, member.devminor))
    else:
        tar.makefile(member, member.name)


def _stamp(member: tarfile.TarInfo) -> None:
    if not member.issym():
        os.chmod(member.name, member.mode)
    with contextlib.suppress(OverflowError):
        os.utime(member.name, (member.mtime, member.mtime), follow_symlinks=False)
