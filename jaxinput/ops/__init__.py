"""Array maths and compiled kernels. Nothing here knows of examples, configs or Grain."""
