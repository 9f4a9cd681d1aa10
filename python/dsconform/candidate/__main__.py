"""The process that `dsconform` starts for a `python`, `triton` or `launcher` candidate."""

import argparse
import faulthandler
import json
import traceback
from pathlib import Path

from dsconform import Unsupported
from dsconform.candidate.channel import Channel, Message
from dsconform.candidate.site import choose_site

_FRAMES_SHOWN = 3
_MAX_CHARACTERS = 2000


def _failure(error: Exception, is_fatal: bool) -> Message:
    """The error, and the user's own frames: the outermost, and the innermost few."""
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [own for own in frames if Path(own.filename).parent != Path(__file__).parent and own.line]
    del frames[1:-_FRAMES_SHOWN]
    text = "".join(traceback.format_exception_only(error)).strip()[:_MAX_CHARACTERS]
    text = text.removeprefix("dsconform.candidate.binding.BindingError: ")
    if "0 active drivers" in text:
        text += "\nWrite `triton =` in place of `python =`, and its kernels run on the emulator."
    places = (f"at {own.filename}:{own.lineno}: {own.line}" for own in reversed(frames))
    return {"type": "error", "message": "\n".join([text, *places]), "fatal": is_fatal}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dsconform.candidate", description=__doc__)
    parser.add_argument("function", help="file.py:name or module:name")
    parser.add_argument("--binding", type=json.loads, default={}, help="the manifest's args, kwargs, grid and returns")
    parser.add_argument("--prepare", help="the function that runs before each call, untimed")
    parser.add_argument("--kind", choices=["python", "triton", "launcher"], default="python", help="the manifest's key")
    arguments = parser.parse_args()
    channel = Channel()
    faulthandler.enable()
    if (opening := channel.receive()) is None:
        return
    try:
        # Importing torch can fail too.
        site = choose_site(opening["device"], arguments.kind, opening["card"])
        from dsconform.candidate.binding import Binding
        from dsconform.candidate.server import Server

        binding = Binding.parse(arguments.binding)
        server = Server(channel, opening, site, arguments.function, binding, arguments.prepare, arguments.kind)
    except Exception as error:
        channel.send(_failure(error, is_fatal=True))
        return
    channel.send(server.greeting())
    while (request := channel.receive()) is not None:
        try:
            channel.send(server.answer(request))
        except Unsupported as reason:
            channel.send({"type": "unsupported", "message": str(reason), "fatal": server.needs_restart})
        except Exception as error:
            # An error of CUDA's lasts as long as the process.
            channel.send(_failure(error, is_fatal=server.device == "gpu") | server.autotuner_state())


if __name__ == "__main__":
    main()
