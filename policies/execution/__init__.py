"""Running an update or an action: eagerly, compiled, or lowered to NumPy."""
