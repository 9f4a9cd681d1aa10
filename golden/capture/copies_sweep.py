"""Tests dsconform on what real tools make of a trained MoE model: quantised copies, and runs of llama.cpp.

    python golden/capture/copies_sweep.py target/release/dsconform FOLDER [PATTERN]

Sound copies and runs must pass. Damaged ones must fail, and be named. The model and its copies are kept in FOLDER and
used again. PATTERN selects rows by their names, as in a shell. The exit code is 1 if a verdict is wrong.
"""

import os
import subprocess
import sys

from environments import DEFAULT_ROOT, LLAMA_CPP

if __name__ == "__main__":
    os.environ["LD_LIBRARY_PATH"] = str(LLAMA_CPP.fast_kernels(DEFAULT_ROOT))
    try:
        LLAMA_CPP.run(DEFAULT_ROOT, "trained/verdicts_on_copies.py", *sys.argv[1:], is_online=True)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
