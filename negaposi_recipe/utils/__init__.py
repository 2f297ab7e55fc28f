"""Errors, logging, filesystem and device helpers."""
