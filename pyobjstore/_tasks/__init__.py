"""Sends code to other processes, and runs it there."""
