"""Tacotron 2 (Shen and others, 2018), with the mutual-information loss of Liu and others (2019)."""
