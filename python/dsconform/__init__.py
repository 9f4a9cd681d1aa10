"""dsconform's side in Python: it serves kernels to `dsconform check`, and captures traces for `dsconform validate`."""

__all__ = ["Unsupported"]


class Unsupported(Exception):
    """Raise this from a candidate to decline a call. The case is then skipped, and never counts as a pass."""
