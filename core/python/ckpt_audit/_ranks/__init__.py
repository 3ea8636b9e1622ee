"""Several processes, and models that are split among them."""
