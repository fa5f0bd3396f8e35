"""The forward pass's operations in plain torch, by which every faster path is checked."""
