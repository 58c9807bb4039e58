"""The accuracy of all ops on hard matrices."""
