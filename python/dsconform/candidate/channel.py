"""The pipes to the harness."""

import json
import os
import sys
from typing import Any

Message = dict[str, Any]


class Channel:
    """Takes over standard input and output, so that nothing else in the process can read or disturb a message."""

    def __init__(self) -> None:
        self._requests = os.fdopen(os.dup(0), encoding="utf-8")
        self._replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr  # Unbuffered, so that a crash loses no line.

    def receive(self) -> Message | None:
        """The next request, unless the harness has finished."""
        line = self._requests.readline()
        return json.loads(line) if line else None

    def send(self, message: Message) -> None:
        print(f"\n@dsconform {json.dumps(message)}", file=self._replies, flush=True)
