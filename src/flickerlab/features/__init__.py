"""Frame batches, and the intermediate values that feature extractors share."""
