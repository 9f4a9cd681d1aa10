"""A tiny byte-level vocabulary that exercises Engram's token classes, and a prompt in it."""

import json

_IMAGE = "<|image|>"
_SPECIAL = ("<|begin|>", "<|end|>", "<|pad|>", _IMAGE)

# Each row is one class.
_CLASSES: tuple[tuple[str | bytes, ...], ...] = (
    *((name,) for name in _SPECIAL),
    ("the", " The", "THE", "the\n"),
    (" ", "  ", "\n", "\t \r\n", "\u00a0"),  # NFKC makes the last a space.
    ("cafe", " caf\u00e9", "CAFE\u0301"),
    ("fin", "\ufb01n", "\uff26\uff29\uff2e"),  # A ligature, and full-width letters.
    ("2", "\u00b2", "\u2461"),
    ("a b", "A \t b", " a\nb "),
    ("ab",),
    # These three normalise to nothing, so each keeps its own text. The last is white space that is only trimmed.
    ("\u0301",),
    ("\u0308",),
    ("\x0b",),
    # Pieces of characters all decode to U+FFFD, and keep their own names.
    (b"\xe4\xb8",),
    (b"\xad",),
    (b" \xe4",),
    (b"\xe4",),
    ("\u4e2d", " \u4e2d"),
    ("i", "\u0130"),
    ("\u03bf\u03c3", "\u039f\u03a3"),  # Letters are lowered one by one, so no final sigma arises.
    ("\u03bf\u03c2",),
    ("ss", "SS"),
    ("\u00df",),
    ("\ud55c", "\u1112\u1161\u11ab"),  # A Hangul syllable, and its letters.
    ("...", "\u2026"),
)


def _bytes(token: str | bytes) -> bytes:
    return token.encode() if isinstance(token, str) else token


# The first of each class come first, so that a later token's class is not its id.
_TOKENS = [_bytes(row[0]) for row in _CLASSES] + [_bytes(token) for row in _CLASSES for token in row[1:]]

_PROMPT: tuple[str | bytes, ...] = (
    *("<|begin|>", " The", " caf\u00e9", "\t \r\n", "\ufb01n", "\u00b2", " "),
    *(b"\xe4\xb8", b"\xad", "A \t b", "\u0301", "\u039f\u03a3"),
    *(_IMAGE, _IMAGE, _IMAGE),
    *("THE", "CAFE\u0301", "\u00a0", "\uff26\uff29\uff2e", "\x0b", "<|pad|>", "\u0130", "\u1112\u1161\u11ab"),
    *("\u2026", b" \xe4", "\u00df", " \u4e2d", "<|end|>"),
)
PROMPT = tuple(_TOKENS.index(_bytes(token)) for token in _PROMPT)
SIZE = len(_TOKENS)
CLASSES = len(_CLASSES)
IMAGE_TOKEN = _SPECIAL.index(_IMAGE)


def _name(token: bytes) -> str:
    """A byte-level vocabulary writes the bytes that do not print as the characters from U+0100 on."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return "".join(chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in token)


def tokenizer_text() -> str:
    """The content of `tokenizer.json`. It has no merges, since only decoding matters."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": index, "content": name} | flags for index, name in enumerate(_SPECIAL)],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {_name(token): at for at, token in enumerate(_TOKENS)}, "merges": []},
        }
    )
