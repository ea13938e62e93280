"""Muon (Jordan and others, 2024), by default with updates as large as Adam's (Liu and others, 2025)."""
