"""Traces a model in an engine, without changing the engine's files. `dsconform validate` reads the result."""
