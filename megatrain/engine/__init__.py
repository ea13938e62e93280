"""Runs iterations on DeepSpeed. This is its only importer, and every workaround for it lives here."""
