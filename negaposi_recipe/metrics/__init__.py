"""Text metrics and their statistics. This package does not import torch."""
