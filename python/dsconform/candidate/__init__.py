"""Serves a Python function to `dsconform check` and `dsconform bench`, over the protocol of docs/protocol.md."""
