"""Derives limits and noise floors from user-supplied examples."""
