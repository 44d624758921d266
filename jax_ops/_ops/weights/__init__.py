"""Running a function of floats on quantised weights, and quantising the weights that it uses."""
