"""Finds the `dsconform` command."""

import os
import shutil
import sysconfig
from pathlib import Path


def find_program() -> Path:
    """`$DSCONFORM`, or the one that was installed with this package, or the one on the path."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    program = shutil.which(os.environ.get("DSCONFORM") or "dsconform", path=folders)
    if program is None:
        raise FileNotFoundError("dsconform is not on the path; install it, or name it in DSCONFORM")
    return Path(program)
