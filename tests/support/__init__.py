"""Helpers, test doubles and reference implementations that the tests share."""
