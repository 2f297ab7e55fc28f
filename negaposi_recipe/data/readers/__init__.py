"""File formats: each reader yields rows with their source location."""
