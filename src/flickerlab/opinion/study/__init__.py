"""Viewing studies: video preparation, vote collection in a browser, and analysis."""
