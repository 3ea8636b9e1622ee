"""Runs a step again: to find where it broke, on which rows, and what a change does to it."""
