"""Subjective quality: viewing studies, correlation of metrics with ratings, and mean opinion score (MOS) prediction."""
