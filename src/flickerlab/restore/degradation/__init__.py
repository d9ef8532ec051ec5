"""Synthetic degradation of clean clips."""
