"""Derivatives where they are hard: at ties, of phases and of graded matrices."""
