"""Writes video files and frame directories."""
