"""Text processing: segmentation, span diffs, entities and their resources."""
