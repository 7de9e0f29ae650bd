"""The system calls that a job is refused. The host compiles the filter, and each worker loads it."""

import errno
import functools
import mmap
import socket

_REFUSED = (
    # Ways into other processes, into new namespaces (where a job would have privileges), or round this filter.
    "ptrace process_vm_readv process_vm_writev pidfd_getfd unshare setns "
    "io_uring_setup io_uring_enter io_uring_register "
    # Memory that no limit counts, and things that outlive their process.
    "memfd_create memfd_secret vmsplice shmget msgget semget mq_open add_key request_key keyctl "
    # Large parts of the kernel that a program has no need of.
    "bpf perf_event_open userfaultfd fanotify_init syslog open_by_handle_at modify_ldt"
)
_NEW_USER = 0x10000000


@functools.cache
def syscall_filter(gpu: bool = False) -> bytes:
    """CUDA's driver needs shared memory, so with `gpu` that is allowed."""
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    refuse = functools.partial(rules.add_rule, seccomp.ERRNO(errno.EPERM))
    for name in _REFUSED.split():
        if gpu and name == "memfd_create":
            continue
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:  # An old libseccomp lacks the newest.
            refuse(name)

    # A filter cannot read the flags of clone3. Told that it is missing, the C library uses clone.
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    refuse("clone", seccomp.Arg(0, seccomp.MASKED_EQ, _NEW_USER, _NEW_USER))
    # An ordinary user's jobs share a user with the worker, and could lower its limits.
    refuse("prlimit64", seccomp.Arg(0, seccomp.MASKED_EQ, 0xFFFFFFFF, 1))
    # This kind of memory stays allocated, and uncounted, for as long as one page of it is mapped.
    shared = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    if not gpu:
        refuse("mmap", seccomp.Arg(3, seccomp.MASKED_EQ, shared, shared))
    # A network namespace does not confine every family: vsock reaches a virtual machine's host.
    for name in ("socket", "socketpair"):
        refuse(name, seccomp.Arg(0, seccomp.GT, socket.AF_INET6))
        for family in range(socket.AF_INET + 1, socket.AF_INET6):
            refuse(name, seccomp.Arg(0, seccomp.EQ, family))

    ours, theirs = socket.socketpair()  # libseccomp writes only to a descriptor, and this one needs no disk.
    with ours, theirs:
        rules.export_bpf(theirs)
        return ours.recv(2**16)
