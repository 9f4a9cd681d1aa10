"""An emulated GPU for this process. It is what `dsconform emulate` and `pytest --dsconform-card` give a program."""
