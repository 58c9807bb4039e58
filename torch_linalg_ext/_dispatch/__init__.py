"""The machinery that every op shares: libraries, registration, batching and autograd."""
