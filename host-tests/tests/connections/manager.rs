//! The built-in subnet manager keeps off fabrics that are not its own.
