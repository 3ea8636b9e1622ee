"""`audit replay --engine torch`: the process that trains a model from its files, as the binary asks."""
