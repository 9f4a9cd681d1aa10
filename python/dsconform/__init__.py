"""The Python side of dsconform."""
