"""The backward pass of causal attention, over tokens that are packed as a forest."""
