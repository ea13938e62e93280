"""Low-latency voice conversion, after LLVC (Sadov and others, 2023)."""
