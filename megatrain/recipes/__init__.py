"""Ready-made models, tasks and data for `megatrain recipe`, each in a folder of its own."""
