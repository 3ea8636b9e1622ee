//! Rows and credentials stay out of what is shared.
