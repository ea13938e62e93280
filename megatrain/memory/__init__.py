"""The memory and the time that a run will need, worked out from its settings with no allocation."""
