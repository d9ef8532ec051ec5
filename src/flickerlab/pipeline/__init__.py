"""Schedules, loads and executes feature extraction, and pools the results."""
