"""The process that `dsconform` starts for the `reference` and `inputs` of a user's own operation."""

import argparse
import faulthandler
import json
import traceback
from pathlib import Path

from dsconform.candidate.channel import Channel
from dsconform.own import UnusableError

_FRAMES_SHOWN = 3
_MAX_CHARACTERS = 2000


def _in_words(error: BaseException) -> str:
    """The error, and the innermost frames of the user's own code."""
    if isinstance(error, UnusableError) and error.__cause__:
        return f"{error}: {_in_words(error.__cause__)}"
    text = str(error) if isinstance(error, UnusableError) else "".join(traceback.format_exception_only(error))
    frames = traceback.extract_tb(error.__traceback__)
    packages = {"dsconform", "torch"}
    own = [frame for frame in frames if frame.line and not packages & set(Path(frame.filename).parts[-4:-1])]
    places = (f"at {frame.filename}:{frame.lineno}: {frame.line}" for frame in reversed(own[-_FRAMES_SHOWN:]))
    return "\n".join([text.strip()[:_MAX_CHARACTERS], *places])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dsconform.own", description=__doc__)
    parser.add_argument("reference", help="file.py:name or module:name")
    parser.add_argument("inputs", help="the same")
    parser.add_argument(
        "--returns", type=json.loads, default=[], help="the names of a tuple that the reference returns"
    )
    arguments = parser.parse_args()
    channel = Channel()
    faulthandler.enable()
    server = None
    while (request := channel.receive()) is not None:
        try:
            # Importing torch can fail too.
            from dsconform.own.server import Server

            server = server or Server(arguments.reference, arguments.inputs, arguments.returns)
            channel.send(server.answer(request))
        except Exception as error:
            channel.send({"error": _in_words(error)})


if __name__ == "__main__":
    main()
