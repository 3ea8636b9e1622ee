//! What replay refuses, lists or assumes.
