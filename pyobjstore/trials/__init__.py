"""Trials on shared data."""
