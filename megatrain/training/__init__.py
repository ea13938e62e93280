"""The one loop, and the contract of what hangs on it."""
