"""The corpus. A name starts with `t` for Triton or `cu` for CUDA C++, then the target; a faulty twin's with `bad`."""

from oracle.case import Case
from oracle.cases import atomics, attention, blackwell, cuda, gluon, matmul, rows, scaled, tma


def all_cases() -> list[Case]:
    modules = (matmul, scaled, gluon, blackwell, tma, attention, cuda, rows, atomics)
    cases = [case for module in modules for case in module.cases()]
    assert len({case.name for case in cases}) == len(cases), "two cases share a name"
    return cases
