//! Which settings of a launch script or config count.
