"""The typed form of a program, and the passes over it that every back end wants."""
