"""Where the weights are, the compiled programs, the guard and the fallback."""
