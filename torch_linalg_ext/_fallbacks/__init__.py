"""ATen's routines, with our order, signs and failures, for the calls that the plan leaves to them."""
