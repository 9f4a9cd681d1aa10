//! Numerical conformance and benchmarking for DeepSeek model blocks.
