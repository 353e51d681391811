"""The samplers' transitions, as pure steps."""
