"""Compilation, tracing, devices and array back ends. Nothing here is particular to EL."""
