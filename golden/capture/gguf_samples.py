"""Writes the GGUF files that the tests read, with llama.cpp's own converter and programs, and traces them in llama.cpp.

    python golden/capture/gguf_samples.py

Each `NAME.gguf` in `tests/inspect/samples/gguf` has a trace with llama.cpp's default settings, and an entry in
`index.json` with the config and the weight recipe of its original.
"""

from environments import DEFAULT_ROOT, LLAMA_CPP, llama_tools

if __name__ == "__main__":
    LLAMA_CPP.run(DEFAULT_ROOT, "samples/gguf_models.py", llama_tools(DEFAULT_ROOT))
    LLAMA_CPP.run(DEFAULT_ROOT, "samples/ggml_types.py")
