"""Reads the logs of megatrain and of other trainers, and says where the time goes. It imports no torch."""
