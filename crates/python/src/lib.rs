//! The Python front end. Each layer uses only those that stand below it here, and no files form a
//! circle; `tests/layers/` holds the crate to both.

mod api;

mod quick;

mod compiled;

mod engine;

mod drjit;

mod op;

mod call;

mod reach;

mod tree;

mod framework;

mod array;

mod trace;

mod py;
