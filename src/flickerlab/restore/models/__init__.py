"""Restoration models, their building blocks and their file format."""
