"""Writers of the sample files that the Rust tests read. Each runs in its tool's environment."""
