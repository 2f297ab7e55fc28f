"""The typed config schema, the YAML loader and component instantiation."""
