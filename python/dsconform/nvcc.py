"""`python -m dsconform.nvcc ...` runs nvcc, from pip if the machine has no other."""

import os
import shutil
import sys

from dsconform.card.toolkit import use_nvcc_from_pip

if __name__ == "__main__":
    use_nvcc_from_pip()
    if (nvcc := shutil.which("nvcc")) is None:
        raise SystemExit("there is no nvcc on the path; run `pip install 'cuda-toolkit[nvcc,cccl]'`")
    os.execv(nvcc, [nvcc, *sys.argv[1:]])
