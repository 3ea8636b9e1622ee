//! Exit 0 means that everything was read.
