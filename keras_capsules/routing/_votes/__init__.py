"""The `Votes` interface, and the memory layouts that implement it."""
