//! What each framework does by default, and what its switches mean.
