"""Runs the user's function under capture/, and keeps its programs for as long as they hold."""
