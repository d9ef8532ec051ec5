"""Pretrained networks, their weights and device selection."""
