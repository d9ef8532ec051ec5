"""Event detectors, one module for each."""
