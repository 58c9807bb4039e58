"""The notation of the derivative formulas, and the formulas that several ops share."""
