"""Runs a plugin that is written in Python, for the binary."""
