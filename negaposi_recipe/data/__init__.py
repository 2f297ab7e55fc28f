"""Data pipeline: files, records, examples, triplets and packed batches."""
