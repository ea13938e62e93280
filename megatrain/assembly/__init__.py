"""Builds a run's parts from its settings and wires them to the loop. Every training command goes through here."""
