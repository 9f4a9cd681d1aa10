# Adjusts llama-cpp-sys-2's build of llama.cpp. `.cargo/config.toml` has CMake include this file in ggml's project.

# The crate builds for the native CPU only under `-C target-cpu=native`, which would change our own kernels too.
set(GGML_NATIVE ON CACHE BOOL "" FORCE)

# Nothing calls libllama, which takes most of the time to compile. The crate links it, so it stays as an empty library.
file(WRITE "${CMAKE_BINARY_DIR}/empty.cpp" "")
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}"
    CALL set_property TARGET llama PROPERTY SOURCES "${CMAKE_BINARY_DIR}/empty.cpp")
