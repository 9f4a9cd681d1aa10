//! The `dsconform` command.

fn main() {}
