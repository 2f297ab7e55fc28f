"""Adapters for other training libraries."""
