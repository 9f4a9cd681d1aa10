"""dsconform's side in Python: an emulated GPU, kernels for `dsconform check`, and traces for `dsconform validate`."""

from dsconform.card.session import Inconclusive, KernelFault, emulate

__all__ = ["Inconclusive", "KernelFault", "Unsupported", "emulate"]


class Unsupported(Exception):
    """Raise this from a candidate to decline a call. The case is then skipped, and never counts as a pass."""
