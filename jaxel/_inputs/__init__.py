"""Conversion and validation of users' data, options and models."""
