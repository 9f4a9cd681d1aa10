"""llama.cpp's library, through the bindings of llama-cpp-python. Its evaluation callback shows each graph's nodes."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsconform.capture.plan import CaptureError

LLAMA = import_module("llama_cpp")
_C = ctypes.CDLL(import_module("llama_cpp.llama_cpp")._lib._name)
"""The same library, for what the bindings leave out. Its handle also finds the functions of ggml."""
_NUMPY_TYPES = {LLAMA.GGML_TYPE_F32: np.float32, LLAMA.GGML_TYPE_I32: np.int32}


def function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of llama.cpp or ggml, with these C types."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, _C))


_name_of = function("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)
_operation_of = function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
_size_of = function("ggml_nbytes", ctypes.c_size_t, ctypes.c_void_p)
_copy_out = function("ggml_backend_tensor_get", None, *[ctypes.c_void_p] * 2, *[ctypes.c_size_t] * 2)


class Node(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("operation", ctypes.c_int),
        ("parameters", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("sources", ctypes.c_void_p * 2),
    )

    @property
    def name(self) -> str:
        """Such as `ffn_out-3`, for layer 3."""
        return str(_name_of(ctypes.addressof(self)).decode())

    @property
    def rotated_channels(self) -> int:
        """How many channels of each head it rotates, which is 0 unless it applies RoPE."""
        return int(self.parameters[1]) if _operation_of(ctypes.addressof(self)) == b"ROPE" else 0

    def source_names(self) -> list[str]:
        """Those of its first two operands."""
        return [Node.from_address(source).name for source in self.sources if source]

    def value(self, axes: int) -> torch.Tensor:
        """A copy, from whichever device holds it. ggml lists the innermost axis first."""
        data = np.empty(_size_of(ctypes.addressof(self)), np.uint8)
        _copy_out(ctypes.addressof(self), data.ctypes.data, 0, data.size)
        sizes, strides = self.sizes[:axes][::-1], self.strides[:axes][::-1]
        return torch.from_numpy(np.ndarray(sizes, _NUMPY_TYPES[self.type], data, strides=strides).copy())


Watcher = Callable[[Node], Callable[[], None] | None]
"""Is shown each node before it is computed, and may give a function to call once it has been."""


class Model:
    """A loaded GGUF."""

    def __init__(self, path: Path, gpu_layers: int = 0) -> None:
        """The rest of a split model is found beside its first file."""
        import_module("llama_cpp._logger").set_verbose(False)
        LLAMA.llama_backend_init()
        settings = LLAMA.llama_model_default_params()
        settings.n_gpu_layers = gpu_layers
        self._path = path
        self._handle = LLAMA.llama_model_load_from_file(bytes(path), settings)
        if not self._handle:
            raise CaptureError(f"llama.cpp cannot load {path}; `dsconform inspect` may say why")
        self._vocabulary = LLAMA.llama_model_get_vocab(self._handle)
        self.vocabulary_size: int = LLAMA.llama_vocab_n_tokens(self._vocabulary)
        self.architecture = self._text("general.architecture")

    def _text(self, key: str) -> str:
        text = ctypes.create_string_buffer(64)
        LLAMA.llama_model_meta_val_str(self._handle, key.encode(), text, len(text))
        return text.value.decode()

    def count(self, key: str, default: int = 0) -> int:
        """A whole number of the architecture's metadata."""
        return int(self._text(f"{self.architecture}.{key}") or default)

    def counts(self, key: str) -> list[int]:
        """A list of such numbers. The loaded model does not keep its lists, so this reads the file's header."""

        class Settings(ctypes.Structure):
            _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))

        pointer, index = ctypes.c_void_p, ctypes.c_int64
        header = function("gguf_init_from_file", pointer, ctypes.c_char_p, Settings)(bytes(self._path), Settings(True))
        found = function("gguf_find_key", index, pointer, ctypes.c_char_p)(
            header, f"{self.architecture}.{key}".encode()
        )
        numbers = []
        if found >= 0:
            data = function("gguf_get_arr_data", ctypes.POINTER(ctypes.c_int32), pointer, index)(header, found)
            numbers = data[: function("gguf_get_arr_n", ctypes.c_size_t, pointer, index)(header, found)]
        function("gguf_free", None, pointer)(header)
        return numbers

    @property
    def has_tokenizer(self) -> bool:
        """A file may have the size of its vocabulary alone."""
        return bool(LLAMA.llama_vocab_type(self._vocabulary) != LLAMA.LLAMA_VOCAB_TYPE_NONE)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with the BOS token if the file asks for one."""
        data = text.encode()
        ids = (LLAMA.llama_token * (len(data) + 2))()
        return list(ids[: LLAMA.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), True, True)])

    @contextmanager
    def running(self, settings: Any, watcher: Watcher) -> Iterator["Context"]:
        """A context with these `llama_context_params`."""
        context = Context(watcher)
        settings.cb_eval = context.callback
        context.handle = LLAMA.llama_init_from_model(self._handle, settings)
        if not context.handle:
            raise CaptureError(f"llama.cpp cannot run {self._path} with these settings")
        try:
            yield context
        finally:
            LLAMA.llama_free(context.handle)


class Context:
    """A model with its KV cache."""

    def __init__(self, watcher: Watcher) -> None:
        """`Model.running` makes one."""
        self.handle: Any = None
        self.callback = LLAMA.ggml_backend_sched_eval_callback(self._evaluated)
        self._watcher = watcher
        self._pending: Callable[[], None] | None = None
        self._errors: list[Exception] = []

    def _evaluated(self, address: int, is_question: bool, _data: Any) -> bool:
        """The scheduler asks about nodes until one is wanted, computes up to that one, and then calls again."""
        try:
            if is_question:
                self._pending = self._watcher(Node.from_address(address))
                return self._pending is not None
            if self._pending:
                self._pending()
        except Exception as error:  # ctypes would only print it.
            self._errors.append(error)
        return True

    def decode(self, inputs: Sequence[int] | torch.Tensor, positions: Sequence[int], sequence: int = 0) -> None:
        """One forward call, on token ids or on embeddings. Every token gets logits, so no layer drops any."""
        is_embedded = isinstance(inputs, torch.Tensor)
        batch = LLAMA.llama_batch_init(len(inputs), inputs.shape[1] if isinstance(inputs, torch.Tensor) else 0, 1)
        batch.n_tokens = len(inputs)
        for row, position in enumerate(positions):
            batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = position, 1, sequence, 1
        for index, value in enumerate(torch.as_tensor(inputs).flatten().tolist()):
            (batch.embd if is_embedded else batch.token)[index] = value
        status = LLAMA.llama_decode(self.handle, batch)
        LLAMA.llama_batch_free(batch)
        if self._errors:
            raise self._errors[0]
        if status:
            raise CaptureError(f"llama_decode returned {status}")
