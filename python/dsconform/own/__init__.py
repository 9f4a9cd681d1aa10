"""Runs a user's PyTorch reference exactly and as noisy replicas, for the judge in the `dsconform` program."""


class UnusableError(ValueError):
    """The reference or its inputs cannot be used, so there is no verdict."""
