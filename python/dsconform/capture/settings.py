"""The arguments of a serving engine: the capture's defaults, the user's own, and those that a capture depends on."""

from typing import Any

from dsconform.capture.plan import CaptureError


def engine_arguments(defaults: dict[str, Any], options: dict[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
    """Refuses an option that contradicts `fixed`, since a pass would then be about settings that never ran."""
    for key, needed in fixed.items():
        if options.get(key, needed) != needed:
            raise CaptureError(f"`{key}={options[key]}` cannot be captured; this capture needs `{key}={needed}`")
    return defaults | options | fixed


def refuse_parallelism(options: dict[str, Any], sizes: tuple[str, ...]) -> None:
    """Refuses any of the parallel `sizes` above 1. Their ranks hold different tokens or layers."""
    for key in sizes:
        if options.get(key, 1) != 1:
            raise CaptureError(f"`{key}={options[key]}` cannot be captured; only tensor parallelism can")
