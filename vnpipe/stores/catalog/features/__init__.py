"""What a store records of a feature: its spec, its steps' timing, and their layout."""
