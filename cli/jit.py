"""Turns on CPython's JIT compiler for a long-running process."""

import os
import sys


def restart_with_jit() -> None:
    """Replace this process by the same command with `PYTHON_JIT=1`, since CPython reads it only at startup.

    Returns if the variable is already set, or the interpreter has no JIT. That of Python 3.14 is not used.
    """
    is_supported = sys.version_info >= (3, 15) and sys._jit.is_available() and os.name == "posix"
    if is_supported and "PYTHON_JIT" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHON_JIT": "1"})
