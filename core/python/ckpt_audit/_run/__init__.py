"""The part of `audit run` that lives in the training process."""
