"""Follows a training loop that does not know of it, at little cost."""
