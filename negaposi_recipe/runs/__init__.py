"""Run directories, their state and format migrations."""
