//! The procedural macros that compile Plimsoll specs.
