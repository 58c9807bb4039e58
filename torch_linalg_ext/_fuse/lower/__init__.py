"""From a graph of ops to the typed form."""
