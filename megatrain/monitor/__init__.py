"""Timers, memory readings, and the lines and records in which a run reports them."""
