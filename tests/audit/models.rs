//! Saves and adapters against what their configs describe.
