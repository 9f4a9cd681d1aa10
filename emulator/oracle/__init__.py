"""The emulator's independent oracle: kernels from other compilers, with answers from numpy."""
