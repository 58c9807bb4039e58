"""The tests that every op of the table gets, and those of single ops."""
